"""No test runs Grafana, so its files are held against its documented provisioning format."""

import json
import re
from configparser import ConfigParser

import yaml

from docker.grafana.alerts import PANELS
from docker.grafana.build import HERE, files
from tests.conftest import ROOT
from tests.harness.drift_rules import read_rules


def read(name):
    return yaml.safe_load((HERE / name).read_text())


DASHBOARD = json.loads((HERE / "dashboard.json").read_text())
(SOURCE,) = read("datasources/prometheus.yml")["datasources"]
(GROUP,) = read("alerting/rules.json")["groups"]


def test_the_committed_files_are_what_the_code_writes():
    for path, content in files().items():
        assert path.read_text() == content, "Run python -m docker.grafana.build"


def test_alert_rules_have_what_provisioning_requires():
    assert GROUP.keys() >= {"name", "folder", "interval"}
    assert int(GROUP["interval"].removesuffix("s")) % 10 == 0  # Grafana's scheduler ticks so.
    for rule in GROUP["rules"]:
        assert rule.keys() >= {"uid", "title", "condition", "data", "for"}
        assert re.fullmatch(r"[\w-]{1,40}", rule["uid"])
        assert rule["condition"] in [step["refId"] for step in rule["data"]]
        assert [step["datasourceUid"] for step in rule["data"]] == [SOURCE["uid"], "__expr__"]
        assert all(
            s["relativeTimeRange"]["from"] > s["relativeTimeRange"]["to"] for s in rule["data"]
        )
    assert "$" not in json.dumps(GROUP)  # Grafana would take it for a variable.


def test_only_a_service_that_is_down_pages_without_data():
    for state in ("noDataState", "execErrState"):
        assert [rule["title"] for rule in GROUP["rules"] if rule[state] != "OK"] == ["DemurDown"]


def test_each_alert_is_in_both_systems_reads_a_recorded_series_and_has_a_runbook():
    recorded = {rule["record"] for rule in read_rules("recording.yml")}
    runbook = (ROOT / "docs" / "monitoring.md").read_text()
    assert [r["title"] for r in GROUP["rules"]] == [a["alert"] for a in read_rules("alerts.yml")]
    for rule in GROUP["rules"]:
        assert rule["data"][0]["model"]["expr"] in recorded
        assert f"\n### {rule['title']}\n" in runbook


def test_the_webhook_gets_every_alert():
    notify = read("alerting/notify-webhook.yml")
    ((contact,), (policy,)) = notify["contactPoints"], notify["policies"]
    assert policy["receiver"] == contact["name"]
    relay = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["webhook-relay"]
    url = contact["receivers"][0]["settings"]["url"]
    assert url == f"http://webhook-relay:{relay['command'][-1]}/"


def test_each_alert_links_to_its_panel():
    titles = {str(panel["id"]): panel["title"] for panel in DASHBOARD["panels"]}
    links = {rule["title"]: rule["annotations"] for rule in GROUP["rules"]}
    assert {link["__dashboardUid__"] for link in links.values()} == {DASHBOARD["uid"]}
    assert {name: titles[link["__panelId__"]] for name, link in links.items()} == PANELS


def test_panels_use_the_provisioned_source_and_do_not_overlap():
    taken = set()
    for panel in DASHBOARD["panels"]:
        assert panel["type"] == "row" or panel["datasource"]["uid"] == SOURCE["uid"]
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells = {(x + i, y + j) for i in range(width) for j in range(height)}
        assert x + width <= 24
        assert taken.isdisjoint(cells)
        taken |= cells


def test_visitors_can_only_look_and_there_is_no_admin():
    settings = ConfigParser()
    settings.read(HERE / "grafana.ini")
    assert settings["auth.anonymous"]["org_role"] == "Viewer"
    assert settings["security"].getboolean("disable_initial_admin_creation")
    assert not settings["auth.basic"].getboolean("enabled")


def test_nothing_calls_home():
    settings = ConfigParser()
    settings.read(HERE / "grafana.ini")
    assert not any(map(settings["analytics"].getboolean, settings["analytics"]))
    for name in ("preinstall_disabled", "public_key_retrieval_disabled"):
        assert settings["plugins"].getboolean(name)
