"""The shipped rules, with their real windows, under `promtool test rules`."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
import yaml

from demur.service.monitoring.drift import EDGES, NOISE_SCALE, SCORES
from tests.conftest import needs_prometheus
from tests.harness.drift_rules import RULES, excesses, read_rules
from tests.harness.drift_traffic import SimulatedService

pytestmark = [pytest.mark.slow, needs_prometheus]

FIRING = 'count by (alertname) (ALERTS{alertstate="firing"})'
EVER_TRUE = "count by (alertname) (count_over_time(ALERTS[1d]))"
DATA_ALERTS = ["DemurOodRate", "DemurDeferralRate", "DemurDrift"]


def series(name, values, instance="a", **labels):
    """`values` has one for each minute; None is a failed scrape."""
    pairs = ",".join(
        f'{k}="{v}"' for k, v in {"job": "demur", "instance": instance, **labels}.items()
    )
    text = " ".join("stale" if value is None else f"{value:.9f}" for value in values)
    return {"series": f"{name}{{{pairs}}}", "values": text}


def replica(*runs, instance="a", models=("m", "m")):
    """The series of a replica. Between two runs it restarts, and misses a scrape."""
    found = {}
    minute = 0
    for counts, model in zip(runs, models, strict=False):
        for name, labels, values in exposed(counts, model):
            known = found.setdefault((name, *labels.items()), [])
            known += [0 if name == "up" else None] * (minute - len(known)) + list(values)
        minute += len(counts.predictions) + 2
    return [
        series(name, [*values, None], instance, **dict(labels))
        for (name, *labels), values in found.items()
    ]


def exposed(counts, model):
    def total(increments):
        return np.cumsum([0, *increments])

    one = np.ones(len(counts.predictions) + 1)
    yield "up", {}, one
    yield "demur_model_info", {"model": model}, one
    yield "demur_promised_rate", {"promise": "ood_rate"}, 0.01 * one
    yield "demur_noise_scale", {}, NOISE_SCALE * one
    for edge in EDGES:
        yield "demur_percentile_diagonal", {"edge": edge}, edge * one
    for name, increments in vars(counts).items():
        if name != "percentile":
            yield f"demur_{name}_total", {}, total(increments)
    for row, score in enumerate(SCORES):
        buckets = {**dict(zip(EDGES, counts.percentile[:, row].T, strict=True))}
        for edge, increments in {**buckets, "+Inf": counts.predictions}.items():
            labels = {"model": model, "score": score, "le": edge}
            yield "demur_percentile_bucket", labels, total(increments)


def alerts(query, minute, *names):
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
    return {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.fixture
def promtool(tmp_path):
    def check(inputs, *expectations):
        suite = {
            "rule_files": [str(RULES / "recording.yml"), str(RULES / "alerts.yml")],
            "group_eval_order": ["demur-recording", "demur-alerts"],
            "evaluation_interval": "1m",
            "tests": [
                {"interval": "1m", "input_series": inputs, "promql_expr_test": list(expectations)}
            ],
        }
        (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
        command = ["promtool", "test", "rules", tmp_path / "suite.yml"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return check


@pytest.fixture
def service(predictor):
    rows, random = predictor.familiar, np.random.default_rng(0)
    return SimulatedService(rows, predictor.promises, predictor.manifest.classes, random)


@pytest.fixture
def unshifted(predictor):
    return predictor.familiar


def test_an_idle_service_pages_nobody(promtool, service, unshifted):
    promtool(replica(service.receive(unshifted, 0, 30)), alerts(EVER_TRUE, 30))


def test_three_odd_images_in_a_quiet_hour_page_nobody(promtool, service, mixed_rows):
    foreign = mixed_rows[:300]
    hours = (service.receive(foreign, 0.05, 60) for _ in range(100))
    odd = next(hour for hour in hours if hour.ood.sum() == hour.predictions.sum() == 3)
    promtool(replica(odd), alerts(EVER_TRUE, 60))


def test_a_trickle_with_foreign_images_pages_in_the_end_and_stops_when_idle(
    promtool, service, mixed_rows
):
    counts = service.receive(mixed_rows, 3, 50).then(service.receive(mixed_rows, 0, 62))
    promtool(
        replica(counts),
        alerts(EVER_TRUE, 20),
        alerts(FIRING, 50, "DemurOodRate", "DemurDeferralRate"),
        alerts(FIRING, 112),
    )


def test_a_large_unshifted_stream_pages_nobody_though_its_noise_is_significant(
    promtool, service, unshifted
):
    counts = service.receive(unshifted, 5000, 30)
    enormous = type(counts)(*(1000 * values for values in vars(counts).values()))
    promtool(replica(enormous), alerts(EVER_TRUE, 30))


def test_a_restart_pages_nobody(promtool, service, unshifted):
    runs = [service.receive(unshifted, 600, 15) for _ in range(2)]
    ever_fired = 'count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1d]))'
    promtool(replica(*runs), alerts(EVER_TRUE, 32, "DemurDown"), alerts(ever_fired, 32))


def test_a_restart_hides_no_shift_but_a_new_model_starts_drift_afresh(
    promtool, service, unshifted, mixed_rows
):
    runs = [service.receive(mixed_rows, 600, 10), service.receive(unshifted, 600, 2)]
    drifting = "count by (alertname) (ALERTS{alertname='DemurDrift'})"
    promtool(replica(*runs), alerts(drifting, 14, "DemurDrift"))
    promtool(replica(*runs, models=("old", "new")), alerts(drifting, 14))


def test_replicas_add_up_and_the_alerts_end_with_the_shift(
    promtool, service, unshifted, mixed_rows
):
    shifted = service.receive(mixed_rows, 900, 10).then(service.receive(unshifted, 900, 11))
    inputs = replica(shifted) + replica(service.receive(unshifted, 300, 21), instance="b")
    promtool(inputs, alerts(FIRING, 10, *DATA_ALERTS), alerts(FIRING, 21))


def test_a_class_that_calibration_often_flags_is_allowed_its_flags(promtool, service, unshifted):
    counts = service.receive(unshifted, 600, 10)
    flagged = replace(counts, ood=0.1 * counts.predictions)
    promtool(replica(flagged), alerts(FIRING, 10, "DemurOodRate"))
    expected = replace(flagged, expected_ood=flagged.ood, expected_deferrals=flagged.ood)
    promtool(replica(expected), alerts(EVER_TRUE, 10))


def test_one_bad_camera_in_twenty_raises_its_own_alert(promtool, service, unshifted):
    def camera(name, flagged):
        totals = {
            "predictions": 30,
            "ood": flagged,
            "expected_ood": 0.3,
            "calibration_variance": 0.06,
        }
        return [
            series(f"demur_source_{what}_total", each * np.arange(13), source=name)
            for what, each in totals.items()
        ]

    counts = service.receive(unshifted, 600, 12)
    pooled = replica(replace(counts, ood=np.full(12, 19 * 0.3 + 9)))
    cameras = [each for n in range(20) for each in camera(f"c{n}", 9 if n == 7 else 0.3)]
    firing = [{"labels": '{alertname="DemurSourceOodRate", source="c7"}', "value": 1}]
    query = 'count by (alertname, source) (ALERTS{alertstate="firing"})'
    promtool(pooled + cameras, {"expr": query, "eval_time": "12m", "exp_samples": firing})


def test_the_benchmarks_copy_of_the_rules_agrees_with_prometheus(
    promtool, service, unshifted, mixed_rows
):
    counts = service.receive(unshifted, 100, 15)
    counts = counts.then(service.receive(mixed_rows, 100, 10))
    counts = counts.then(service.receive(mixed_rows, 5, 15))
    recorded = {rule["alert"]: rule["expr"].split()[0] for rule in read_rules("alerts.yml")}
    promtool(
        replica(counts),
        *(
            {
                "expr": f"abs({recorded[name]} - {excess[minute - 1]}) < bool 0.002",
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": '{job="demur"}', "value": 1}],
            }
            for name, excess in excesses(counts, 0.01).items()
            for minute in (15, 20, 25, 40)
        ),
    )


def requests(status, per_minute, route="/predict"):
    return series("demur_requests_total", per_minute * np.arange(13), route=route, status=status)


def shed(per_minute):
    return series("demur_shed_total", per_minute * np.arange(13))


UP = series("up", [1] * 13)


@pytest.mark.parametrize(
    ("traffic", "pages"),
    [
        ([requests(200, 100), requests(503, 10), shed(10)], True),
        ([requests(200, 100, "/predict/batch"), shed(10)], True),
        ([requests(500, 2), shed(0)], True),
        ([requests(200, 1000), requests(503, 15), shed(15)], False),
        ([requests(200, 1000, "/v2/models/{model}/infer"), shed(15)], False),
        ([requests(200, 1), requests(500, 0.2), shed(0)], False),
        ([requests(200, 10), requests(415, 100), shed(0)], False),
    ],
)
def test_errors_page_when_they_are_ours_and_many(promtool, traffic, pages):
    promtool([UP, *traffic], alerts(FIRING, 12, *["DemurErrors"] * pages))


@pytest.mark.parametrize(
    ("route", "per_minute", "pages"),
    [("/predict", 60, True), ("/predict", 1, False), ("/predict/batch", 60, False)],
)
def test_latency_pages_when_many_requests_take_seconds(promtool, route, per_minute, pages):
    buckets = [
        series("demur_request_duration_seconds_bucket", share * np.arange(13), route=route, le=edge)
        for edge, share in {"1.0": 0.8 * per_minute, "2.5": per_minute, "+Inf": per_minute}.items()
    ]
    inputs = [UP, requests(200, per_minute, route), *buckets]
    promtool(inputs, alerts(FIRING, 12, *["DemurLatency"] * pages))


@pytest.mark.parametrize("inputs", [[UP, series("up", [1] + [0] * 12, "b")], []])
def test_a_replica_that_is_down_or_no_target_at_all_pages(promtool, inputs):
    promtool(inputs, alerts(FIRING, 5, "DemurDown"))


@pytest.mark.parametrize(
    ("cause", "days", "firing"),
    [("quota", 6, ["DemurAuditStopped"]), ("off", 8, ["DemurAuditUnlabelled"])],
)
def test_an_audit_that_has_stopped_or_gets_no_labels_pages(promtool, cause, days, firing):
    inputs = [
        series("demur_audit_stopped", [1] * 13, cause=cause),
        series("demur_audit_waiting_seconds", [86400 * days] * 13),
    ]
    promtool([UP, *inputs], alerts(FIRING, 12, *firing))


def test_one_models_foreign_traffic_pages_under_its_name_and_is_not_diluted(promtool):
    def model(name, images, flagged):
        for metric, each in {
            "predictions": images,
            "ood": flagged,
            "expected_ood": 0,
            "calibration_variance": 0,
        }.items():
            yield series(f"demur_{metric}_total", each * np.arange(13), model_name=name)
        yield series("demur_promised_rate", [0.01] * 13, promise="ood_rate", model_name=name)
        yield series("demur_noise_scale", [NOISE_SCALE] * 13, model_name=name)

    query = 'count by (model_name) (ALERTS{alertname="DemurOodRate", alertstate="firing"})'
    firing = {
        "expr": query,
        "eval_time": "12m",
        "exp_samples": [{"labels": '{model_name="small"}', "value": 1}],
    }
    promtool([UP, *model("large", 100_000, 0), *model("small", 100, 50)], firing)
