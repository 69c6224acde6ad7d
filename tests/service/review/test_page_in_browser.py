"""The review page in headless Chromium. Each test has a service and a capture folder of its own."""

import copy
import re
import threading
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest
from fastapi import FastAPI
from PIL import Image
from playwright.sync_api import expect

from demur.data.reviewed import read_verdicts
from demur.inference.explanation import ExplanationData, data_url
from demur.inference.predictor import Predictor
from demur.promises.rates import Rates
from demur.service.settings import Settings
from demur.tensors import to_npz
from tests.conftest import ROOT
from tests.harness.apps import create_app, switch
from tests.harness.browser import PHONE, browsing, needs_chromium, watched_page
from tests.harness.server import png
from tests.harness.threaded import serving
from tests.harness.wide import CLASSES, wide_model

pytestmark = [pytest.mark.slow, needs_chromium]

MARKUP = "<img src=x onerror=alert(1)>.png"
TORN = (ROOT / "examples" / "four-or-nine.png").read_bytes()
SMALL_PHONE = {"width": 320, "height": 568}


@pytest.fixture(scope="module")
def host():
    app = FastAPI()
    with serving(app) as address, browsing(f"http://{address}") as context:
        yield SimpleNamespace(app=app, url=f"http://{address}", context=context, numbers=count())


class Site:
    def __init__(self, host, stack, model, folder, **settings):
        self.app = create_app(model, Settings(capture=folder, review_key="sésame", **settings))
        self._path, self._context, self._stack = f"/{next(host.numbers)}", host.context, stack
        self._folder = folder
        host.app.mount(self._path, self.app)
        stack.callback(self.app.state.models.close)
        self._client = stack.enter_context(
            httpx2.Client(base_url=host.url + self._path, trust_env=False)
        )

    def capture(self, images):
        answers = [self._client.post("/predict", files={"image": (MARKUP, i)}) for i in images]
        return [answer.json().get("capture_id") for answer in answers]

    def say(self, capture_id, **verdict):
        key = {"authorization": "Bearer sésame".encode()}
        body = {"capture_id": capture_id, **verdict}
        self._client.post("/feedback", json=body, headers=key).raise_for_status()

    def verdicts(self):
        return {each.id: each.label or each.state for each in read_verdicts(self._folder)}

    def open(self, path="/review"):
        page = self._stack.enter_context(watched_page(self._context))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else None)
        page.goto(self._path + path)
        return page

    def reviewer(self):
        expect((page := self.open()).locator("#key")).to_be_focused()
        press(page, "sésame", "Enter")
        return page


@pytest.fixture
def site(host, predictor, tmp_path):
    with ExitStack() as stack:
        yield lambda model=predictor, audit_rate=1, **settings: Site(
            host, stack, model, tmp_path, audit_rate=audit_rate, **settings
        )


def press(page, *keys):
    """Returns the image that is up afterwards."""
    for key in keys:
        page.keyboard.press(key) if key.istitle() or len(key) == 1 else page.keyboard.type(key)
        settled(page)
    return settled(page)


def settled(page):
    page.wait_for_selector("body:not([aria-busy=true])")
    return page.locator("#review").get_attribute("data-capture-id")


def test_images_are_labelled_blind_by_keyboard_alone(site, digits):
    images, labels = (part[::20][:8] for part in digits)
    site = site()
    truth = dict(zip(site.capture(map(png, images)), map(str, labels), strict=True))
    page, expected = site.open(), {}
    press(page, "wrong", "Enter")
    expect(page.locator("#wrong-key")).to_be_visible()
    shown, theirs = press(page, "sésame", "Enter"), settled(site.reviewer())
    assert "%" not in page.locator("#choices").inner_text()
    expect(page.locator("#explain")).to_be_hidden()

    assert press(page, "f") != shown
    assert (press(page, "u"), site.verdicts()) == (shown, {})
    width = page.locator("#photo").bounding_box()["width"]
    press(page, "z")
    assert page.locator("#photo").bounding_box()["width"] == pytest.approx(2.5 * width, abs=2)

    for _ in range(5):
        expected[shown], shown = truth[shown], press(page, truth[shown])
    for key, state in (("f", "foreign"), ("s", "skipped")):
        expected[shown], shown = state, press(page, key)
    assert (site.verdicts(), truth.keys() - expected.keys()) == (expected, {theirs})
    expect(page.locator("#counts")).to_have_text("1 left · 5 labelled · 1 foreign · 1 skipped")
    expect(page.locator("#empty")).to_contain_text("other reviewers")


def test_a_phone_searches_1000_classes_and_markup_stays_text(site, predictor):
    site = site(wide_model(predictor), audit_rate=0)
    site.capture([(ROOT / "examples" / "house.png").read_bytes()] * 4)
    page = site.reviewer()
    page.set_viewport_size(PHONE)
    expect(page.locator("#choices button").first).to_contain_text(CLASSES[-1])
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    first, second = settled(page), press(page, "Enter")
    third = press(page, "/", "(4177)", "Enter")
    assert third == second  # Nothing matches, and Enter makes no class of a typing error.
    third = press(page, "Escape", "/", "(417) größe", "Enter")
    expect(page.locator("#last")).to_have_text(f"Saved: {CLASSES[417]}")
    press(page, "/", "<b>new</b>", "Tab", "Enter")
    expect(page.locator("#last")).to_have_text("Saved: <b>new</b>")
    fourth = settled(page)
    press(page, "2", "l")  # A class that has been given has a key.
    assert page.locator("main img, main b").count() == 1 + 4
    given = {first: CLASSES[-1], second: CLASSES[417], third: "<b>new</b>", fourth: CLASSES[417]}
    assert site.verdicts() == given


def test_a_broken_promise_and_a_stopped_audit_show_to_every_reviewer(site, seven):
    site = site(max_capture_bytes=2 * 30 * 8192)
    ids, page = site.capture([seven] * 30), site.reviewer()
    for capture_id in ids[:20]:
        site.say(capture_id, label="7")
    press(colleague := site.reviewer(), "p")
    error = colleague.locator("#rates section").first
    expect(error).to_contain_text(
        re.compile(r"Not shown to be broken.*limit is 0.34%.*0 of 20 images")
    )
    expect(page.locator("#warnings")).to_be_empty()

    for capture_id in ids[20:]:
        site.say(capture_id, label="1")
    site.capture([seven])
    expect(page.locator("#warnings")).to_contain_text(re.compile("broken.*Wrong, if not deferred"))
    expect(page.locator("#warnings")).to_contain_text("--evict-unlabelled")
    assert "Promise broken" in page.title()
    press(colleague, "p")
    expect(error).to_contain_text(re.compile(r"Broken.*10 of 30 images.*failures began"))
    expect(error.locator("svg .band")).to_be_visible()
    expect(colleague.locator("#advice")).to_contain_text(
        re.compile(r"at least \d{3} more.*demur compare")
    )


def test_after_a_reload_a_label_is_found_and_corrected_and_a_class_is_merged(site, seven):
    site = site()
    right, slip, dent, typed, _ = site.capture([seven] * 5)
    for capture_id, label in ((right, "7"), (slip, "1"), (dent, "scratch"), (typed, "Kratzer")):
        site.say(capture_id, label=label, new_class=True)
    page = site.reviewer()
    page.reload()  # It does not ask for the key again.
    expect(page.locator("#photo")).to_be_visible()
    press(page, "/", "scracth")
    expect(page.locator("#choices button")).to_have_text(["scratch", "New class “scracth”…"])

    press(page, "Escape", "l")
    tiles = page.locator("#tiles button")
    expect(tiles.locator("img[src]")).to_have_count(4)
    page.check("#disputed")
    expect(tiles).to_have_count(3)
    page.fill("#until", "2020-01-01")
    expect(page.locator("#gallery-note")).to_have_text("No label matches.")
    page.fill("#until", "")
    page.select_option("#verdict", label="1")
    expect(tiles).to_have_count(1)
    settled(page)
    tiles.click()
    assert settled(page) == slip
    press(page, "7")
    expect(tiles.locator("bdi").first).to_have_text("7")

    page.select_option("#verdict", label="Kratzer")
    page.fill("#into", "scratch")
    settled(page)
    page.click("#merge button")
    expect(page.locator("#gallery-note")).to_have_text("Changed 1 of the labels.")
    assert site.verdicts() == {right: "7", slip: "7", dent: "scratch", typed: "scratch"}


def test_a_double_tap_labels_one_image_and_a_new_class_moves_no_key(site, predictor, seven):
    fewer = copy.copy(predictor)
    fewer.manifest = predictor.manifest.model_copy(update={"classes": list("klmnopqrst")})
    site = site(fewer)
    ids, page = site.capture([seven] * 5), site.reviewer()
    first, buttons = settled(page), page.locator("#choices button")
    keys = buttons.all_inner_texts()
    # The second tap comes as soon as the next image is up.
    page.evaluate("""() => new Promise((done) => {
        const tap = () => document.querySelector("#choices button").click();
        const watch = new MutationObserver(() => setTimeout(() => done(tap(watch.disconnect()))));
        watch.observe(document.querySelector("#review"), {attributeFilter: ["data-capture-id"]});
        tap();
    })""")
    second = settled(page)
    assert site.verdicts() == {first: "k"}
    expect(page.locator("#last")).to_contain_text("came too soon")

    page.reload()
    site.say(next(each for each in ids if each not in (first, second)), label="a", new_class=True)
    expect(page.locator("#photo")).to_be_visible()
    press(page, "a")
    assert buttons.all_inner_texts() == [*keys, "a"]
    press(page, "2")
    assert site.verdicts()[second] == "l"


def test_no_verdict_and_no_undo_overwrites_a_colleagues(site, seven, monkeypatch):
    monkeypatch.setattr("demur.data.labels.LEASE", -1)  # Every hold has expired.
    site = site()
    site.capture([seven] * 3)
    page, colleague = site.reviewer(), site.reviewer()
    first = settled(page)
    assert settled(colleague) == first
    press(colleague, "7")
    second = press(page, "1")
    expect(page.locator("#last")).to_contain_text(
        "Not saved. Somebody else has changed this image to '7'"
    )

    press(page, "2")
    press(colleague, "l")
    colleague.click(f"#tiles [data-capture-id='{second}']")
    settled(colleague)
    press(colleague, "7")
    press(page, "u")
    expect(page.locator("#last")).to_contain_text("Not saved.")
    assert site.verdicts() == {first: "7", second: "7"}


def test_undo_takes_back_a_verdict_whose_reply_was_lost(site, seven):
    site = site()
    site.capture([seven] * 3)
    first = settled(page := site.reviewer())
    second = press(page, "7")
    page.route("**/feedback*", lambda route: route.fetch() and route.abort(), times=1)
    press(page, "3", "Enter")  # Try again.
    assert (press(page, "u"), site.verdicts()) == (second, {first: "7"})


def test_after_a_reload_of_the_model_its_own_audit_images_come_first(site, predictor, seven):
    site, successor = site(), copy.copy(predictor)
    old = site.capture([seven] * 12)
    page, colleague = site.reviewer(), site.reviewer()
    successor.bundle_id, successor.names_in_store = "new", ("new",)
    switch(site.app, successor)
    new = site.capture([seven] * 2)
    assert {press(page, "7"), press(colleague, "a")} == set(new)
    assert press(page, "7") in old


def test_on_a_small_phone_the_image_stays_beside_every_button(site, seven):
    site = site()
    site.capture([seven])
    page = site.reviewer()
    page.set_viewport_size(SMALL_PHONE)
    for button in (*page.locator("#choices button").all(), page.locator("#skip")):
        button.click(trial=True)  # It scrolls there, and checks that nothing covers it.
        expect(page.locator("#photo")).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("[scrollY > 0, document.documentElement.scrollWidth]") == [True, 320]


def test_why_gives_the_reason_with_pictures_and_holds_up_no_verdict(site, bundle):
    stored = ExplanationData.from_bytes(bundle.explanation)
    count, picture = len(stored.labels), data_url(Image.new("L", (8, 8))).encode()
    stored = replace(stored, names=np.full(count, MARKUP), thumbnails=np.full(count, picture))
    model = Predictor(replace(bundle, explanation=to_npz(vars(stored))), device="cpu")
    site, gate, explain = site(model, audit_rate=0), threading.Event(), model.explainer.explain
    model.explainer.explain = lambda *given: gate.wait(60) and explain(*given)
    site.capture([TORN] * 2)
    page = site.reviewer()
    first = press(page, "e")
    press(page, "9")
    assert site.verdicts() == {first: "9"}
    gate.set()
    press(page, "e")
    expect(page.locator("#why")).to_contain_text("torn between “4” (75%) and “9” (25%)")
    expect(page.locator("#why h2")).to_have_text(
        ["Why", *(f"Nearest training images of {c}" for c in "49")]
    )
    expect(page.locator("#why img")).to_have_count(6)


def test_why_names_a_class_that_is_always_reviewed_and_how_to_get_pictures(site, bundle, seven):
    site = site(Predictor(bundle, Rates(accept_only=["1"]), "cpu"), audit_rate=0)
    site.capture([seven])
    press(page := site.reviewer(), "e")
    expect(page.locator("#why")).to_contain_text(re.compile("Every answer of “7”.*--thumbnails"))
    playground = site.open("/")
    playground.set_input_files("input[type=file]", ROOT / "examples" / "seven.png")
    expect(playground.locator("#result")).to_contain_text("Always checked")
