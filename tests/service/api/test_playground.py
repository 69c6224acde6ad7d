import base64
import io

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from demur.images.decoding import decode
from demur.service.settings import Settings
from tests.harness.apps import create_app
from tests.harness.scraping import Scrape
from tests.harness.server import png
from tests.harness.wide import RULE, wide_model


def seen(response):
    file = base64.b64decode(response.raise_for_status().json()["seen"].partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(file)))


def test_an_untouched_image_gets_the_answer_of_predict(client, seven):
    inspection = client.post("/page/inspect", content=seven).json()
    answer = client.post("/predict?top_k=5&members=true", content=seven).json()
    members = answer.pop("members")
    assert inspection["answer"] == answer
    for entry, spread in zip(answer["probabilities"], inspection["spread"], strict=True):
        assert spread == [member["probabilities"][entry["index"]] for member in members]


def test_the_picture_is_the_models_input_and_is_cropped_only_once(predictor):
    wide = wide_model(predictor)
    photo = png(np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8))
    with TestClient(create_app(wide, Settings())) as client:
        first = seen(client.post("/page/inspect", content=photo))
        np.testing.assert_array_equal(first, decode(photo, RULE))
        again = seen(client.post("/page/inspect?cropped=true", content=png(first)))
        np.testing.assert_array_equal(again, first)
        distorted = seen(client.post("/page/inspect?rotation=30&noise=0.2", content=photo))
        np.testing.assert_array_equal(distorted, wide.seen[-1])


def test_rotation_is_clockwise_and_noise_has_the_deviation_asked_for(client, seven):
    upright = seen(client.post("/page/inspect", content=seven))
    turned = seen(client.post("/page/inspect?rotation=90", content=seven))
    np.testing.assert_array_equal(turned, np.rot90(upright, -1))
    grey = png(np.full((28, 28), 128, np.uint8))
    noisy = seen(client.post("/page/inspect?noise=0.1", content=grey))
    assert noisy.std() == pytest.approx(25.5, rel=0.1)


@pytest.mark.parametrize("query", ["rotation=nan", "rotation=181", "noise=-1", "noise=inf"])
def test_a_slider_out_of_range_is_refused(client, seven, query):
    assert client.post(f"/page/inspect?{query}", content=seven).status_code == 422


def test_the_pages_images_are_neither_drift_nor_captured(predictor, seven, tmp_path):
    with TestClient(create_app(predictor, Settings(capture=tmp_path, audit_rate=1))) as client:
        assert client.post("/page/inspect?noise=1", content=seven).json()["answer"]["defer"]
        metric = Scrape(client)
    assert metric("demur_predictions_total") == metric("demur_recent_answers") == 0
    assert metric("demur_requests_total", route="/page/inspect", status="200") == 1
    assert not list(tmp_path.rglob("*.png"))


def test_the_histogram_holds_every_calibration_image(client):
    overview = client.get("/page/overview").json()
    assert sum(overview["counts"]) == overview["info"]["calibration_images"]


def test_only_the_files_are_open_without_the_key(predictor):
    with TestClient(create_app(predictor, Settings(api_key="s3cret"))) as client:
        assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
        assert client.get("/page/assets/main.js").status_code == 200
        assert client.get("/page/assets/routes.py").status_code == 404
        assert client.get("/page/assets/..%2Foverview").status_code == 401
        assert client.get("/page/overview").status_code == 401
        assert client.post("/page/inspect").status_code == 401


def test_every_documented_route_has_its_own_name_in_the_metrics(client):
    paths = list(client.get("/openapi.json").json()["paths"])
    for path in paths:
        client.options(path)
    assert {
        s.labels["route"] for s in Scrape(client).samples if s.labels.get("status") == "405"
    } == {path.replace("/versions/{version}", "") for path in paths}
