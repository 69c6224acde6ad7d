"""The real service and a real Prometheus with our configuration, in which a minute is a second."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest
import yaml

from tests.conftest import ROOT, SHIPPED, needs_prometheus
from tests.harness.drift_rules import RULES, read_rules
from tests.harness.server import png, serve

pytestmark = [pytest.mark.slow, needs_prometheus]

GRAFANA = ROOT / "docker" / "grafana"
KEY = "a-key-for-this-test"


def hurried(text):
    text = re.sub(r"\b(\d+)m\b", r"\1s", text.replace("15s", "250ms"))
    return re.sub(r"\b(\d+)h\b", r"\1m", text)


@contextmanager
def prometheus(folder, service):
    for name in ("prometheus.yml", "recording.yml", "alerts.yml"):
        (folder / name).write_text(hurried((RULES / name).read_text()))
    configuration = yaml.safe_load((folder / "prometheus.yml").read_text())
    (job,) = configuration["scrape_configs"]
    job["scrape_interval"] = job["scrape_timeout"] = "1s"  # Room for a busy machine.
    job["static_configs"] = [{"targets": [service.removeprefix("http://")]}]
    job["authorization"]["credentials_file"] = "key"
    (folder / "key").write_text(KEY)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]
    with (
        subprocess.Popen(command) as process,
        httpx2.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
    ):
        try:
            yield client
        finally:
            process.kill()


def query(client, expression, since=None):
    """The series at this moment, or all that had a number at some time `since`."""
    route, span = ("query_range", {"start": since, "end": time.time(), "step": 0.25})
    if since is None:
        route, span = "query", {}
    response = client.get(f"/api/v1/{route}", params={"query": expression, **span})
    assert response.status_code != 400, response.text
    found = response.raise_for_status().json()["data"]["result"]
    return [s for s in found if any(v != "NaN" for _, v in s.get("values") or [s["value"]])]


def until(client, expression, meanwhile=lambda: None):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        meanwhile()
        try:
            if query(client, expression):
                return
        except httpx2.HTTPError:
            pass  # Prometheus is starting.
        time.sleep(0.1)
    pytest.fail(f"{expression} never held")


@pytest.fixture(scope="module")
def stack(tmp_path_factory, digits):
    """Two workers get familiar images, and then 30% foreign ones until the OOD alert fires."""
    images = iter(list(digits[0]) * 100)

    def send(foreign):
        files = [png(~next(images) if n < foreign else next(images)) for n in range(30)]
        server.client.post("/predict", content=files.pop(), headers={"Connection": "close"})
        server.answers(files)

    def mislabel():
        post = partial(server.client.post, headers={"Authorization": "Bearer reviewer"})
        if item := post("/review/next", params={"queue": "audit", "reviewer": "one"}).json()[
            "item"
        ]:
            post("/feedback", json={"capture_id": item["capture_id"], "foreign": True})

    review = ["--capture", str(tmp_path_factory.mktemp("captured")), "--audit-rate", "0.03"]
    review += ["--review-key", "reviewer", "--max-capture-bytes", "2000000"]
    with (
        serve(SHIPPED, "--workers", "2", "--device", "cpu", "--api-key", KEY, *review) as server,
        prometheus(tmp_path_factory.mktemp("prometheus"), server.url) as client,
    ):
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        server.client.params = {"source": "camera"}
        until(client, "instance:demur_down:excess == 0 unless ALERTS")
        started = time.time()
        until(
            client,
            "job:demur_drift:excess and on () demur_predictions_total > 1000",
            lambda: send(0),
        )
        shifted = time.time()
        until(client, 'ALERTS{alertname="DemurOodRate", alertstate="firing"}', lambda: send(9))
        until(client, "job:demur_drift:excess > 0", lambda: send(9))
        until(
            client,
            'ALERTS{alertname="DemurPromiseViolated", promise="max_error"}',
            lambda: (send(9), mislabel()),
        )
        yield SimpleNamespace(
            prometheus=client, service=server, started=started, shifted=shifted, ended=time.time()
        )


def moments(stack, expression):
    found = query(stack.prometheus, expression, stack.started)
    return [moment for series in found for moment, _ in series["values"]]


def test_no_alert_expression_is_true_on_familiar_traffic(stack):
    for alert in read_rules("alerts.yml"):
        assert min(moments(stack, alert["expr"]), default=stack.ended) > stack.shifted, alert
    for judged in ("ood", "deferrals", "drift"):  # Not for want of images.
        assert min(moments(stack, f"job:demur_{judged}:excess <= 0")) < stack.shifted + 0.25


def test_foreign_images_make_the_ood_rule_true_for_grafana_too(stack):
    (group,) = json.loads((GRAFANA / "alerting" / "rules.json").read_text())["groups"]
    (rule,) = (rule for rule in group["rules"] if rule["title"] == "DemurOodRate")
    assert moments(stack, f"{rule['data'][0]['model']['expr']} > 0")


def test_labels_that_refute_a_promise_raise_an_alert_that_names_it(stack):
    found = query(stack.prometheus, 'ALERTS{alertname="DemurPromiseViolated"}')
    assert {series["metric"]["promise"] for series in found} == {"max_error"}


def test_every_dashboard_query_returns_data(stack):
    panels = json.loads((GRAFANA / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    assert expressions
    for expression in expressions:
        filled = (
            expression.replace("$job", "demur")
            .replace("$model", "")
            .replace("$__rate_interval", "5s")
        )
        assert moments(stack, filled), filled


def test_every_rule_evaluates_without_error(stack):
    groups = stack.prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def test_the_example_sends_familiar_and_then_foreign_images(stack, tmp_path, seven):
    for name, image in {
        "familiar": seven,
        "foreign": (ROOT / "examples/house.png").read_bytes(),
    }.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "image.PNG").write_bytes(image)
    command = [sys.executable, ROOT / "examples" / "traffic.py", "--minutes=0.005", "--share=1"]
    command += [f"--{name}={tmp_path / name}" for name in ("familiar", "foreign")]
    command += [f"--url={stack.service.url}", f"--prometheus={stack.prometheus.base_url}"]
    keyed = os.environ | {"DEMUR_API_KEY": KEY}
    first, second = subprocess.check_output(command, text=True, env=keyed).splitlines()
    assert "  0% ood" in first
    assert "100% ood" in second
    assert "DemurOodRate" in second


@pytest.mark.parametrize("listening", [True, False])
def test_the_images_health_check_follows_the_service(stack, listening):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = stack.service.client.base_url.port if listening else deaf.getsockname()[1]
        command = [sys.executable, ROOT / "docker" / "healthcheck.py"]
        result = subprocess.run(command, env={"DEMUR_PORT": str(port)}, capture_output=True)
    assert result.returncode == (0 if listening else 1)
    assert b"Traceback" not in result.stderr
