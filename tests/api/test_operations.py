import numpy as np

from benchmarks.serving import png
from tests.scraping import Scrape


def test_model_states_the_promises_and_their_scope(client):
    model = client.get("/model").json()
    assert model["classes"] == list("0123456789")
    assert (model["input"]["width"], model["input"]["height"], model["device"]) == (28, 28, "cpu")
    assert model["promises"]["ood_rate"]["rate"] == 0.01
    assert all(
        model["promises"][name]["certified"] for name in ("ood_rate", "max_error", "coverage")
    )
    assert "traffic like the calibration images" in model["scope"]


def test_probes_are_green_only_while_the_batcher_runs(client):
    probes = ("/healthz", "/readyz")
    assert [client.get(route).status_code for route in probes] == [200, 200]
    client.portal.call(lambda: client.app.state.pipeline.start().cancel())
    assert [client.get(route).status_code for route in probes] == [503, 503]


def test_openapi_gives_both_readings_of_the_two_terms(client):
    assert client.get("/docs").status_code == 200
    terms = client.get("/openapi.json").json()["components"]["schemas"]["Uncertainty"]["properties"]
    for name in ("mean_entropy", "mean_kl"):
        assert "aleatoric" in terms[name]["description"]
        assert "epistemic" in terms[name]["description"]


def test_an_unknown_route_or_method_gets_a_problem_object(client):
    assert client.get("/nowhere").json()["code"] == "not_found"
    assert client.get("/predict").json()["code"] == "method_not_allowed"


def test_metrics_count_what_happened(client, seven):
    for body in (seven, seven, png(np.zeros((28, 28), np.uint8)), b"junk"):
        client.post("/predict", content=body)
    client.get("/some/raw/url")
    metric = Scrape(client)
    assert all(sample.name.startswith("demur_") for sample in metric.samples)
    assert metric("demur_requests_total", route="/predict", status="200") == 3
    assert metric("demur_requests_total", route="/predict", status="415") == 1
    assert metric("demur_requests_total", route="other", status="404") == 1
    assert metric("demur_request_duration_seconds_count", route="/predict") == 4
    assert metric("demur_predictions_total") == metric("demur_batch_size_sum") == 3
    assert metric("demur_ood_total") == metric("demur_deferrals_total") == 1
    for stage in ("decode", "queue", "inference"):
        assert metric("demur_stage_duration_seconds_count", stage=stage) == 3
    for term in ("total", "mean_entropy", "mean_kl"):
        assert metric("demur_uncertainty_nats_count", term=term) == 3
