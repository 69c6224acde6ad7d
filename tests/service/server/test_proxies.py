"""A real server, as proxies, probes and browsers meet it."""

import gzip
import json
import os

import httpx2
import pytest
from playwright.sync_api import expect

from tests.conftest import ROOT, SHIPPED
from tests.harness.browser import browsing, needs_chromium, watched_page
from tests.harness.nginx import FLAGS, NGINX, nginx
from tests.harness.server import serve, until

pytestmark = pytest.mark.slow

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    return tmp_path_factory.mktemp("captured")


@pytest.fixture(scope="module")
def server(captured):
    flags = [*FLAGS, "--workers", "1", "--cors-origins", f"{ORIGIN}:443/", "--audit-rate", "1"]
    with serve(SHIPPED, *flags, "--capture", str(captured)) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(server):
    if not (NGINX or os.environ.get("CI")):
        pytest.skip("nginx is not installed")
    with nginx(server.port) as port:
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("prefix", ["", "/vision"])
def test_probes_take_head_and_v2_takes_a_slash(server, prefix):
    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"):
        reply = server.client.head(prefix + path)
        assert (reply.status_code, reply.content) == (200, b"")
    assert server.client.get(f"{prefix}/v2/").json()["name"] == "demur"


def test_only_a_listed_origin_may_read_answers_and_errors(server):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = server.client.options("/predict", headers=asking | {"origin": ORIGIN})
    refusal = server.client.post("/predict", content=b"no image", headers={"origin": ORIGIN})
    assert (preflight.status_code, refusal.status_code) == (200, 415)
    assert {each.headers["access-control-allow-origin"] for each in (preflight, refusal)} == {
        ORIGIN
    }
    stranger = server.client.get("/model", headers={"origin": "https://other.example"})
    assert "access-control-allow-origin" not in stranger.headers


def test_forwarded_headers_count_only_from_a_trusted_proxy(server):
    headers = {"x-forwarded-host": "front.example", "x-forwarded-proto": "https"}
    assert server.client.get("/model/", headers=headers).headers["location"] == (
        "https://front.example/vision/model"
    )
    elsewhere = httpx2.HTTPTransport(local_address="127.0.0.2")
    with httpx2.Client(transport=elsewhere, trust_env=False) as stranger:
        reply = stranger.get(f"{server.url}/model/", headers=headers)
    assert reply.headers["location"] == f"{server.url}/vision/model"


def test_control_characters_of_a_source_are_stored_spelt_out(server, captured, seven):
    name = server.client.post("/predict?source=a%1B%0Ab", content=seven).json()["capture_id"]
    record = captured / "audit" / f"{name}.audit.json"
    until(record.exists)
    assert json.loads(record.read_text())["source"] == "a\\x1b\\nb"


def test_nginx_passes_answers_and_redirects_under_the_prefix(proxy, seven):
    with httpx2.Client(base_url=f"{proxy}/vision", trust_env=False) as client:
        reply = client.post(
            "/predict", content=gzip.compress(seven), headers={"content-encoding": "gzip"}
        )
        assert reply.json()["label"] == "7"
        assert client.get("/model/").headers["location"] == f"{proxy}/vision/model"


@needs_chromium
def test_the_page_and_the_docs_work_behind_nginx_and_ask_nobody_else(proxy):
    asked = []
    with browsing(proxy) as context, watched_page(context) as page:
        context.route(lambda url: not url.startswith(proxy), lambda route: route.abort())
        page.on("request", lambda request: asked.append(request.url))
        page.goto("/vision")
        expect(page.locator("#workbench")).to_be_visible()
        page.set_input_files("input[type=file]", ROOT / "examples" / "seven.png")
        expect(page.locator("#verdict")).to_contain_text("seven.png")

        page.goto("/vision/docs")
        page.get_by_text("/model", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("calibration_images")
    assert {
        url for url in asked if not url.startswith((f"{proxy}/vision", "data:", "blob:"))
    } == set()
