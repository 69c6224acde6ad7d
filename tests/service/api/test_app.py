import subprocess
import sys

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image

import demur
from demur.service.api.app import standalone_app
from demur.service.settings import Settings
from tests.conftest import ROOT
from tests.harness.scraping import Scrape
from tests.harness.server import png

KEY = {"authorization": "Bearer secret"}


def hosting(**settings):
    host = FastAPI()
    host.mount("/vision", standalone_app(Settings(device="cpu", **settings)))
    return host


@pytest.fixture(scope="module")
def client():
    host = hosting(api_key="secret", max_body_bytes=10_000)
    with TestClient(host, base_url="http://testserver/vision") as client:
        yield client


def test_a_mounted_app_answers_and_counts_under_its_own_routes(client, seven):
    assert client.post("/predict", content=seven, headers=KEY).json()["label"] == "7"
    with TestClient(client.app, base_url=client.base_url, headers=KEY) as second_loop:
        assert second_loop.get("/metrics").status_code == 503
    page = client.get("/metrics", headers=KEY).text
    assert 'route="/predict"' in page
    assert "_created" not in page


def test_the_key_spares_the_probes_alone_under_a_prefix(client):
    assert client.get("/readyz").status_code == client.get("/healthz").status_code == 200
    assert client.get("/model").status_code == client.get("/x/healthz").status_code == 401
    assert client.get("/docs").headers["www-authenticate"].startswith("Basic")


def test_the_docs_point_under_the_prefix(client):
    assert "url: 'openapi.json'" in client.get("/docs", headers=KEY).text
    assert client.get("/openapi.json", headers=KEY).json()["servers"] == [{"url": "/vision"}]


def test_a_body_is_refused_from_its_header_under_a_prefix(client, seven):
    headers = KEY | {"content-length": "20000"}
    assert client.post("/predict", content=seven, headers=headers).status_code == 413


def test_it_outlives_the_event_loop_that_started_it(seven):
    client = TestClient(hosting(), base_url="http://testserver/vision")  # A loop for each request.
    assert [client.post("/predict", content=seven).status_code for _ in range(3)] == [200] * 3
    assert Scrape(client)("demur_predictions_total") == 3


HOST = """
import logging, signal
from PIL import Image
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client import Counter, generate_latest

def state():
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return signals, logging.root.handlers[:], logging.root.level, Image.MAX_IMAGE_PIXELS

Counter("orders", "The host's own.").inc()
before, host = state(), FastAPI()
from demur.service.api.app import standalone_app
from demur.service.settings import Settings
host.mount("/v", standalone_app(Settings(device="cpu")))
assert "orders" not in TestClient(host).get("/v/metrics").raise_for_status().text
TestClient(host).post("/v/predict", content=open("examples/seven.png", "rb")).raise_for_status()
assert state() == before
assert b"orders_created" in generate_latest() and b"demur_" not in generate_latest()
"""


def test_the_host_keeps_its_logging_signals_metrics_and_pixel_limit():
    subprocess.run([sys.executable, "-c", HOST], cwd=ROOT, check=True)


@pytest.mark.parametrize("hosts_limit", [None, 100])
def test_our_pixel_limit_holds_whatever_the_hosts_is(seven, monkeypatch, hosts_limit):
    client = TestClient(hosting(max_pixels=1000), base_url="http://testserver/vision")
    large = png(np.zeros((40, 40), np.uint8))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", hosts_limit)
    assert client.post("/predict", content=seven).status_code == 200
    assert client.post("/predict", content=large).status_code == 413


@pytest.mark.parametrize("shared_folder", [False, True])
def test_two_mounted_apps_count_apart(seven, shared_folder, tmp_path, monkeypatch):
    if shared_folder:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    first, second = (TestClient(demur.create_app("mnist", device="cpu")) for _ in range(2))
    for client in (first, first, second):
        client.post("/predict", content=seven).raise_for_status()
    assert [Scrape(client)("demur_predictions_total") for client in (first, second)] == [2, 1]
    assert any(tmp_path.iterdir()) == shared_folder


def test_a_second_lifespan_answers_and_captures(seven, tmp_path):
    app = demur.create_app("mnist", device="cpu", capture=tmp_path, audit_rate=1)
    for lifespans in (1, 2):
        with TestClient(app) as client:
            assert client.post("/predict", content=seven).status_code == 200
        assert len(list(tmp_path.glob("audit/*.png"))) == lifespans
