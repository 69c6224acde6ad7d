"""The page in headless Chromium."""

import copy
import re

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from demur.bundle.folder import read_bundle
from demur.inference.predictor import Predictor
from demur.promises.rates import Promise
from demur.service.settings import Settings
from tests.conftest import ROOT
from tests.harness.apps import create_app, switch
from tests.harness.browser import PHONE, browsing, needs_chromium, watched_page
from tests.harness.threaded import serving
from tests.harness.wide import CLASSES, wide_model

SEVEN, HOUSE = ROOT / "examples" / "seven.png", ROOT / "examples" / "house.png"

pytestmark = [pytest.mark.slow, needs_chromium]


@pytest.fixture(scope="module")
def apps(predictor):
    two_classes = Predictor(read_bundle(ROOT / "tests" / "fixtures" / "format-1"), device="cpu")
    numbered = copy.copy(two_classes)
    numbered.manifest = numbered.manifest.model_copy(update={"classes": ["0", "1"]})
    lapsed = Promise(rate=0.05, threshold=0.5, certified=False, obstacle="it has no labels")
    numbered.promises = numbered.promises.model_copy(update={"max_miss": {"1": lapsed}})
    numbered.certificate = copy.copy(numbered.certificate)
    numbered.certificate.terms = numbered.manifest.model_copy(update={"caveats": []})
    numbered.certificate.promises = numbered.promises
    return {
        "/numbered": create_app(numbered, Settings()),
        "/locked": create_app(predictor, Settings(api_key="s3crét")),
        "/two": create_app(two_classes, Settings()),
        "/wide": create_app(wide_model(predictor), Settings()),
        "/reloaded": create_app(predictor, Settings()),
        "": create_app(predictor, Settings()),
    }


@pytest.fixture(scope="module")
def context(apps):
    host = FastAPI()
    for prefix, app in apps.items():
        host.mount(prefix, app)
    with serving(host) as address, browsing(f"http://{address}") as context:
        yield context


@pytest.fixture
def page(context):
    with watched_page(context) as page:
        yield page


def visit(page, path="/", *files):
    page.goto(path)
    expect(page.locator("#workbench")).to_be_visible()
    if files:
        page.set_input_files("#files", files)


def upload(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def expect_answer(page, label):
    expect(page.locator("#probabilities bdi").first).to_have_text(label)


def test_several_images_get_a_verdict_each_and_a_bad_one_an_explanation(page, predictor, seven):
    hostile = "<img src=x onerror=alert(1)>.png"
    files = [("seven.png", seven), (hostile, b"[notes]"), ("house.png", HOUSE.read_bytes())]
    visit(page, "/", *(upload(*file) for file in files))
    expect(page.locator("#headline")).to_have_text(re.compile("This is .*7"))
    expect(page.locator("#file-name")).to_have_text("seven.png")
    expect(page.locator("#class-names li:visible")).to_have_text(list("0123456789"))
    expect(page.locator(".sign")).to_have_text(["✓", "×", "!"])
    ticks = page.locator("#probabilities li").first.locator(".tick")
    expect(ticks).to_have_count(len(predictor.manifest.members))
    assert page.locator("#seen").evaluate("image => image.naturalWidth") == 28
    zone = page.locator("#foreign-zone").bounding_box()["x"]
    assert page.locator("#marker").bounding_box()["x"] < zone

    page.get_by_role("button", name=hostile).click()
    expect(page.locator("#headline")).to_have_text(hostile)
    expect(page.locator("#explanation")).to_contain_text("not an image in a known format")
    expect(page.locator("#figures")).to_be_hidden()

    page.get_by_role("button", name="house.png").press("Enter")
    expect(page.locator("#badge")).to_have_text("Foreign: ask a person")
    assert page.locator("#marker").bounding_box()["x"] >= zone - 2


@pytest.mark.parametrize("how", ["drop", "paste"])
def test_an_image_may_be_dropped_or_pasted(page, seven, how):
    visit(page)
    script = """([how, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "seven.png"));
        document.body.dispatchEvent(how === "drop"
            ? new DragEvent(how, {dataTransfer: data, bubbles: true})
            : new ClipboardEvent(how, {clipboardData: data, bubbles: true}));
    }"""
    page.evaluate(script, [how, list(seven)])
    expect_answer(page, "7")


def test_the_sliders_raise_the_doubt_and_reset_restores_it(page):
    visit(page, "/", SEVEN)
    expect_answer(page, "7")
    untouched = page.locator("#total").inner_text()
    for slider, value, figure in [("Rotate", "90", "#total"), ("Add noise", "50", "#score")]:
        page.get_by_label(slider).fill(value)
        expect(page.locator(figure)).to_contain_text("→")
        before, after = map(float, re.findall(r"[\d.]+", page.locator(figure).inner_text()))
        assert after > before
        page.get_by_role("button", name="Reset").click()
        expect(page.locator("#total")).to_have_text(untouched)


def test_a_slider_that_moves_during_a_request_ends_on_its_last_value(page):
    visit(page, "/", SEVEN)
    expect_answer(page, "7")
    asked = []
    page.on("request", lambda request: asked.extend(re.findall(r"noise=([\d.]+)", request.url)))
    with page.expect_response(re.compile(r"noise=0\.3&")):
        page.get_by_label("Add noise").evaluate("""slider => {
            for (slider.value = 1; slider.value <= 30; slider.value++)
                slider.dispatchEvent(new Event("input", {bubbles: true}));
            slider.value = 30;
        }""")
    assert asked == ["0.01", "0.3"]


def test_a_small_digit_in_a_corner_is_read_and_so_is_one_from_the_keyboard(page):
    visit(page)
    pad = page.locator("#pad").bounding_box()
    page.mouse.move(pad["x"] + 20, pad["y"] + 20)
    page.mouse.down()
    page.mouse.move(pad["x"] + 75, pad["y"] + 20)
    page.mouse.move(pad["x"] + 40, pad["y"] + 100)
    page.mouse.up()
    expect_answer(page, "7")

    page.get_by_role("button", name="Clear").press("Enter")
    expect(page.locator("#headline")).to_have_text("See how sure the model is")
    expect(page.locator("#figures")).to_be_hidden()
    for key in ["Tab", "Space", *["ArrowDown"] * 6, "Space"]:
        page.keyboard.press(key)
    expect_answer(page, "1")
    expect(page.locator("#images li")).to_have_count(2)


def test_it_asks_for_the_key_and_works_under_a_prefix(page):
    page.goto("/locked/")
    key = page.get_by_label("This service needs its API key.")
    key.fill("wrong")
    key.press("Enter")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    page.keyboard.type("s3crét")  # In the place of the refused one, which is selected.
    key.press("Enter")
    expect(page.locator("#workbench")).to_be_visible()
    with page.expect_response("**/locked/page/inspect"):
        page.set_input_files("#files", SEVEN)
    expect_answer(page, "7")


def test_the_first_click_after_the_keyboard_opens_the_chooser(page):
    page.goto("/locked/")
    page.locator("#key").fill("s3crét")
    page.keyboard.press("Enter")
    expect(page.locator("#pad")).to_be_visible()  # press() does not wait for that.
    page.locator("#pad").press("ArrowDown")
    expect(page.locator("#pad-keys")).to_be_visible()
    before = page.locator("#choose").bounding_box()
    with page.expect_file_chooser():
        page.locator("#choose").click(delay=50)
    assert page.locator("#choose").bounding_box() == before


def test_a_new_key_counts_though_it_was_only_typed(page):
    visit(page)
    page.route("**/inspect", lambda route: route.fulfill(status=401, json={}), times=1)
    page.set_input_files("#files", HOUSE)
    page.locator("#key").fill("renewed")
    with page.expect_request("**/inspect") as asked:
        page.set_input_files("#files", SEVEN)
    assert asked.value.headers["authorization"] == "Bearer renewed"
    expect(page.locator("#unlock")).to_be_hidden()


@pytest.mark.parametrize(("path", "rows"), [("/two/", 2), ("/wide/", 5)])
def test_two_classes_and_a_thousand_fit_a_phone(page, path, rows):
    page.set_viewport_size(PHONE)
    visit(page, path, SEVEN)
    expect(page.locator("#probabilities li")).to_have_count(rows)
    expect(page.locator("#pad")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_it_follows_a_reload_and_class_names_stay_text(page, apps, predictor):
    visit(page, "/reloaded/", SEVEN)
    expect_answer(page, "7")
    switch(apps["/reloaded"], wide_model(predictor))
    page.get_by_label("Rotate").press("ArrowRight")
    expect(page.locator("#model")).to_contain_text("1,000 classes")
    expect_answer(page, CLASSES[-1])
    expect(page.locator("#headline")).to_contain_text(CLASSES[-1])
    expect(page.locator("#explanation")).to_contain_text("more")
    expect(page.locator("#class-names li").last).to_have_text(CLASSES[-1])


def test_a_failure_is_told_plainly_and_may_be_tried_again(page):
    visit(page)
    page.route("**/inspect", lambda route: route.fulfill(status=502, body="<h1>Gateway"), times=1)
    page.set_input_files("#files", SEVEN)
    expect(page.locator("#explanation")).to_contain_text("status 502")
    page.get_by_role("button", name="seven.png").click()
    expect_answer(page, "7")

    page.route("**/inspect?*", lambda route: route.abort(), times=1)
    page.get_by_label("Rotate").fill("90")
    expect(page.locator("#problem")).to_contain_text("did not get through")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#total")).to_contain_text("→")
    expect(page.locator("#problem")).to_be_hidden()


def test_a_request_that_hangs_is_given_up_and_may_be_tried_again(page):
    visit(page)
    address = page.url
    with page.context.browser.new_page() as page:  # A clock is set for a whole context.
        page.clock.install()
        visit(page, address)
        held = []
        page.route("**/inspect", lambda route: held.append(route), times=1)
        with page.expect_request("**/inspect"):
            page.set_input_files("#files", SEVEN)
        page.clock.fast_forward("00:36")
        expect(page.locator("#explanation")).to_have_text("No answer came in 35 seconds.")
        page.get_by_role("button", name="Try again").click()
        expect_answer(page, "7")


def test_numbered_classes_get_no_pad_and_a_lapsed_promise_for_one_is_shown(page):
    visit(page, "/numbered/")
    expect(page.locator("#caveats")).to_contain_text("max_miss of '1' 0.05 is not certified")
    expect(page.locator("#pad")).to_be_hidden()


def test_a_dropped_folder_is_not_blamed_on_the_service(page):
    visit(page)
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(SEVEN.parent)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 200, "data": data})
    expect(page.locator("#explanation")).to_contain_text("This is a folder")


@pytest.mark.parametrize(("p_value", "words"), [(0.5, "looks familiar"), (0.02, "is unusual")])
def test_an_accepted_image_near_the_threshold_is_not_called_familiar(page, p_value, words):
    visit(page)
    answer = {"label": "7", "confidence": 0.99, "prediction_set": ["7"], "ood_p_value": p_value}
    script = "async it => (await import('/page/assets/words.js')).verdict(it, {}).explanation"
    assert words in page.evaluate(script, answer)


@pytest.mark.parametrize(
    ("members", "runner_up", "headline", "rest"),
    [
        ("947", 0.05, "Perhaps “9” or “4”", "It could also be “7”."),
        ("9", 0.4, "Perhaps “9” or “4”", ""),
        ("9", 0.05, "Perhaps “9”", ""),
    ],
)
def test_an_unsure_verdict_names_the_other_candidates(page, members, runner_up, headline, rest):
    visit(page)
    answer = {"label": "9", "defer": True, "reasons": [], "prediction_set": list(members)}
    answer["probabilities"] = [{"label": "9"}, {"label": "4", "probability": runner_up}]
    script = "async answer => (await import('/page/assets/words.js')).verdict(answer, {})"
    words = [page.evaluate(script, answer)[part] for part in ("headline", "explanation")]
    assert [re.sub("[\u2068\u2069]", "", text) for text in words] == [headline, rest]


def test_an_answer_is_explained_only_while_that_is_asked_for(page):
    visit(page, "/", HOUSE)
    expect(page.locator("#badge")).to_have_text("Foreign: ask a person")
    expect(page.locator("#why")).to_be_hidden()
    page.get_by_label("Explain the answer").check()
    expect(page.locator("#why")).to_contain_text("looks foreign")
    page.get_by_label("Explain the answer").uncheck()
    expect(page.locator("#why")).to_be_hidden()
