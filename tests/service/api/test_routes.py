import base64
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.stats import entropy

from demur.service.runtime import decoder
from tests.conftest import ROOT
from tests.harness.scraping import Scrape
from tests.harness.server import png


def b64(data):
    return base64.b64encode(data).decode()


def test_the_answer_follows_the_contract(client, seven):
    answer = client.post("/predict", content=seven).json()
    assert list(answer) == [
        "label", "index", "confidence", "probabilities", "prediction_set", "uncertainty",
        "ood", "ood_score", "ood_p_value", "defer", "reasons", "model",
    ]  # fmt: skip
    assert (answer["label"], answer["index"], answer["prediction_set"]) == ("7", 7, ["7"])
    assert (answer["ood"], answer["defer"], answer["reasons"]) == (False, False, [])
    assert answer["probabilities"][0] == {
        "label": "7", "index": 7, "probability": answer["confidence"],
    }  # fmt: skip
    probabilities = [entry["probability"] for entry in answer["probabilities"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert len(probabilities) == 10
    assert re.fullmatch(r"mnist@[0-9a-f]{8}", answer["model"])


def test_the_members_explain_the_answer_whatever_top_k_hides(client):
    image = (ROOT / "examples" / "four-or-nine.png").read_bytes()
    answer = client.post("/predict?members=true&top_k=2", content=image).json()
    weights = np.array([member["weight"] for member in answer["members"]])
    members = np.array([member["probabilities"] for member in answer["members"]])
    mean = weights @ members
    assert len(answer["probabilities"]) == 2
    assert answer["members"][-1]["name"] == "backbone"
    assert answer["confidence"] == pytest.approx(mean.max(), abs=1e-5)
    assert answer["uncertainty"] == pytest.approx(
        {
            "total": entropy(mean),
            "mean_entropy": weights @ entropy(members, axis=1),
            "mean_kl": weights @ entropy(members, mean[None], axis=1),
            "variance": (weights @ (members - mean) ** 2).sum(),
        },
        abs=1e-5,
    )


def test_a_drawing_that_is_no_digit_is_deferred_as_foreign(client):
    answer = client.post("/predict", content=(ROOT / "examples" / "house.png").read_bytes()).json()
    assert (answer["ood"], answer["defer"], answer["reasons"][0]) == (True, True, "ood")


@pytest.mark.parametrize(
    "form",
    [
        lambda x: {"content": x, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        lambda x: {"content": x, "headers": {"content-type": "application/json"}},
        lambda x: {"files": {"file": ("wrong.txt", x, "text/plain")}, "data": {"note": "hi"}},
        lambda x: {"json": {"image": b64(x)}},
        lambda x: {"json": {"image": "data:image/png;base64," + base64.encodebytes(x).decode()}},
        lambda x: {"json": {"image": base64.urlsafe_b64encode(x).decode().rstrip("=")}},
        lambda x: {"content": f'\ufeff {{"image": "{b64(x)}"}}'.encode()},
        lambda x: {"json": {"image": b64(x), "padding": " " * 300_000}},
        lambda x: {"content": iter([x[:50], x[50:]])},
    ],
)
def test_every_way_to_send_an_image_gives_the_same_answer(client, seven, form):
    assert (
        client.post("/predict", **form(seven)).json()
        == client.post("/predict", content=seven).json()
    )


MULTIPART = {"content-type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        ({}, 400, "missing_image"),
        ({"content": b"not an image"}, 415, "unsupported_image"),
        ({"content": png(np.eye(200, dtype=np.uint8))[:90]}, 422, "damaged_image"),
        ({"content": png(np.zeros((1001, 1000), np.uint8))}, 413, "too_many_pixels"),
        ({"content": bytes(500_001)}, 413, "body_too_large"),
        ({"content": [bytes(300_000)] * 2}, 413, "body_too_large"),
        ({"content": b'{"image": '}, 400, "malformed_request"),
        ({"content": b"[" * 100_000}, 413, "json_too_complex"),
        ({"json": {"picture": "x"}}, 400, "missing_image"),
        ({"json": {"image": 5}}, 400, "malformed_request"),
        ({"json": {"image": "https://example.com/é.png"}}, 400, "malformed_request"),
        ({"files": {"image": (None, "seven.png")}}, 400, "missing_image"),
        ({"files": [("a", ("a", b"1")), ("b", ("b", b"2"))]}, 400, "malformed_request"),
        ({"content": b"junk", "headers": MULTIPART}, 400, "malformed_request"),
        ({"content": b"--b\r\nA: b\r\n\r\ncut", "headers": MULTIPART}, 400, "malformed_request"),
        ({"content": b"x", "params": {"top_k": 0}}, 422, "invalid_parameter"),
    ],
)
def test_bad_input_gets_a_problem_object(client, request_, status, code):
    response = client.post("/predict", **request_)
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert problem["detail"]


@pytest.mark.parametrize("as_json", [True, False])
def test_a_batch_keeps_its_order_around_a_bad_image(client, digits, as_json):
    files = [png(digits[0][0]), b"junk", png(digits[0][1]), png(digits[0][2])]
    body = {"files": [("images", ("same.png", file)) for file in files]}
    if as_json:
        body = {"json": {"images": list(map(b64, files))}}
    results = client.post("/predict/batch", **body).json()["results"]
    assert results.pop(1)["error"]["code"] == "unsupported_image"
    assert [result["index"] for result in results] == digits[1][:3].tolist()


def test_a_batch_has_a_size_limit(client, seven):
    response = client.post("/predict/batch", json={"images": [b64(seven)] * 6})
    assert (response.status_code, response.json()["code"]) == (413, "too_many_images")


def test_a_slow_decode_holds_up_no_other_request(client, seven, monkeypatch):
    decoding, release, open_image = threading.Event(), threading.Event(), decoder.open_image

    def slow_on_demand(data, *arguments):
        if data == b"slow":
            decoding.set()
            release.wait(30)
        return open_image(seven, *arguments)

    monkeypatch.setattr(decoder, "open_image", slow_on_demand)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.post, "/predict", content=b"slow")
        decoding.wait(30)
        assert client.post("/predict", content=seven).status_code == 200
        assert not slow.done()
        release.set()
        assert slow.result().status_code == 200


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
