"""The review page in headless Chromium."""

from contextlib import closing

import httpx2
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from demur.data.labels import LabelStore, Verdict
from demur.service.api.app import create_app
from demur.service.settings import Settings
from tests.conftest import ROOT
from tests.harness.browser import PHONE, browsing, needs_chromium, watched_page
from tests.harness.server import png
from tests.harness.threaded import serving
from tests.harness.wide import CLASSES, wide_model

pytestmark = [pytest.mark.slow, needs_chromium]

MARKUP = "<img src=x onerror=alert(1)>.png"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("captured")


@pytest.fixture(scope="module")
def url(predictor, root):
    host = FastAPI()
    for name, model, rate in (("digits", predictor, 1), ("wide", wide_model(predictor), 0)):
        settings = Settings(capture=root / name, audit_rate=rate, review_key="sésame")
        host.mount(f"/{name}", create_app(model, settings))
    with serving(host) as address:
        yield f"http://{address}"


@pytest.fixture(scope="module")
def context(url):
    with browsing(url) as context:
        yield context


@pytest.fixture
def page(context):
    with watched_page(context) as page:
        yield page


def capture(url, images):
    with httpx2.Client(trust_env=False) as client:
        answers = [client.post(f"{url}/predict", files={"image": (MARKUP, i)}) for i in images]
    return [answer.json()["capture_id"] for answer in answers]


def verdicts(folder):
    with closing(LabelStore(folder, only_to_read=True)) as store:
        return {each.id: each.verdict for each in store.judged()}


def press(page, *keys):
    """Returns the image that is up afterwards."""
    for key in keys:
        page.keyboard.press(key) if key.istitle() or len(key) == 1 else page.keyboard.type(key)
        expect(page.locator("body")).not_to_have_attribute("aria-busy", "true")
    return page.locator("#review").get_attribute("data-capture-id")


def sign_in(page, name):
    page.goto(f"/{name}/review")
    expect(page.locator("#key")).to_be_focused()
    press(page, "wrong", "Enter")
    expect(page.locator("#wrong-key")).to_be_visible()
    return press(page, "sésame", "Enter")


def test_fifty_images_are_labelled_blind_by_keyboard_alone(page, context, url, root, digits):
    images, labels = (part[::20][:53] for part in digits)
    truth = dict(zip(capture(f"{url}/digits", map(png, images)), map(str, labels), strict=True))
    shown, expected = sign_in(page, "digits"), {}
    with watched_page(context) as colleague:
        theirs = sign_in(colleague, "digits")
    assert "%" not in page.locator("#choices").inner_text()
    expect(page.locator("#explain")).to_be_hidden()

    assert press(page, "f") != shown
    assert press(page, "u") == shown
    assert verdicts(root / "digits") == {}
    width = page.locator("#photo").bounding_box()["width"]
    press(page, "z")
    assert page.locator("#photo").bounding_box()["width"] == pytest.approx(2.5 * width, abs=2)

    for _ in range(50):
        expected[shown] = Verdict("labelled", truth[shown])
        shown = press(page, truth[shown])
    for key, state in (("f", "foreign"), ("s", "skipped")):
        expected[shown], shown = Verdict(state), press(page, key)
    assert verdicts(root / "digits") == expected
    assert truth.keys() - expected.keys() == {theirs}
    expect(page.locator("#counts")).to_have_text("1 left · 50 labelled · 1 foreign · 1 skipped")
    expect(page.locator("#empty")).to_contain_text("other reviewers")


def test_a_phone_searches_1000_classes_and_markup_stays_text(page, url, root):
    capture(f"{url}/wide", [(ROOT / "examples" / "house.png").read_bytes()] * 4)
    page.set_viewport_size(PHONE)
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else None)
    first = sign_in(page, "wide")
    expect(page.locator("#choices button").first).to_contain_text(CLASSES[-1])
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    second = press(page, "Enter")
    third = press(page, "/", "(4177)", "Enter")
    assert third == second  # Nothing matches, and Enter makes no class of a typing error.
    third = press(page, "Escape", "/", "(417) größe", "Enter")
    expect(page.locator("#last")).to_have_text(f"Saved: {CLASSES[417]}")
    press(page, "/", "<b>new</b>", "Tab", "Enter")
    expect(page.locator("#last")).to_have_text("Saved: <b>new</b>")
    assert page.locator("main img, main b").count() == 1
    labels = {name: verdict.label for name, verdict in verdicts(root / "wide").items()}
    assert labels == {first: CLASSES[-1], second: CLASSES[417], third: "<b>new</b>"}
