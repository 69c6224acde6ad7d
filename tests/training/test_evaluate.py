import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

from demur.bundle.folder import read_bundle, read_extras, write_bundle
from demur.cli import main
from demur.data.arrays import read_npz
from demur.data.samples import Dataset, Sample
from demur.data.seen import SeenImages
from demur.images.decoding import DecodeRule, decode
from demur.inference.predictor import Predictor
from demur.promises.rates import Rates
from demur.promises.terms import Caveat
from demur.training.corruptions import KINDS
from demur.training.evaluate import evaluate
from demur.training.evaluation.assessment import corrupted_images_in_fit, side_experiment_size
from demur.training.evaluation.report import render
from demur.training.evaluation.results import OURS, Evaluation
from demur.training.evaluation.robustness import saved, whole_frame
from demur.training.evaluation.summary import cost_and_gain
from demur.training.options import EvaluateOptions
from tests.conftest import SHIPPED
from tests.harness.browser import PHONE, browsing, needs_chromium, watched_page

pytestmark = pytest.mark.usefixtures("_quick")

HOSTILE = ["<img src=x>", r"$\frac$", "{{ 7 * 7 }}", '"><script>', "猫 & 犬", *"56789"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def run(model, data, *flags):
    main(["evaluate", *map(str, [model, "--data", data, *flags])])


def measure(model, data, **options):
    return evaluate(EvaluateOptions(model=model, data=str(data), corrupted_images=0, **options))


@pytest.fixture(scope="module")
def turned(digits):
    return digits[0][300:360].transpose(0, 2, 1)


@pytest.fixture(scope="module")
def out(_quick, write_variant, data, turned, tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluated")
    model = write_variant(root / "model", fitted_corruptions=["fog"], backbone_temperature=3)
    np.savez(root / "turned.npz", x=turned)
    (root / "noise").mkdir()
    for number, image in enumerate(turned[:5]):
        Image.fromarray(255 - image).save(root / "noise" / f"{number}.png")
    before = contents(model)
    ood = ["--ood", root / "turned.npz", "--ood", root / "noise"]
    run(model, data, *ood, "--corrupted-images", 12, "--json", root / "out" / "result.json")
    assert contents(model) == before
    return root / "out"


@pytest.fixture(scope="module")
def result(out):
    return Evaluation.model_validate_json((out / "result.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def served(predictor, data):
    with np.load(data) as arrays:
        pixels = arrays["x"][..., None]
        return predictor.predict(pixels), predictor.run(pixels), arrays["y"]


def test_the_figures_are_those_of_the_served_answers(result, served):
    answers, outputs, labels = served
    logits = outputs.backbone_logits.astype(float)
    for model, probabilities in (
        ("backbone", softmax(logits, 1)),
        ("scaled", softmax(logits / 3, 1)),
    ):
        assert result.quality["nll"][model].value == pytest.approx(log_loss(labels, probabilities))
    of_label = outputs.probabilities[range(300), labels]
    assert result.quality["nll"].demur.value == pytest.approx(-np.log(of_label).mean(), rel=1e-4)

    wrong = [a.index != label for a, label in zip(answers, labels, strict=True) if not a.defer]
    measured = result.promise("max_error").measured
    assert (measured.count, measured.of) == (sum(wrong), len(wrong))
    assert result.deferral.error["scaled"].of == len(wrong)
    assert result.promise("ood_rate").measured.count == sum(answer.ood for answer in answers)
    for row in result.classes:
        own = [answers[i] for i in np.flatnonzero(labels == int(row.name))]
        assert row.deferred["demur"] == np.mean([answer.defer for answer in own])
        assert row.coverage["demur"] == np.mean([int(row.name) in a.prediction_set for a in own])


def test_each_foreign_set_is_scored_and_blank_and_noise_are_added(
    result, served, predictor, turned
):
    assert [each.name for each in result.foreign] == ["turned", "noise (2)", "blank", "noise"]
    assert [each.flagged.value for each in result.foreign[1:]] == [1, 1, 1]
    both, detectors = (served[1], predictor.run(turned[..., None])), result.foreign[0].detectors
    for key, pick in {
        OURS: lambda outputs: outputs.ood_score,
        "demur.mean_kl": lambda outputs: outputs.mean_kl,
        "backbone.energy": lambda outputs: -np.log(np.exp(outputs.backbone_logits).sum(axis=1)),
        "scaled.msp": lambda outputs: -softmax(outputs.backbone_logits / 3, 1).max(axis=1),
    }.items():
        expected = roc_auc_score(np.arange(360) >= 300, np.concatenate([pick(o) for o in both]))
        assert detectors[key].auroc.value == pytest.approx(expected, abs=1e-3)
        assert sum(detectors[key].histogram.foreign) == pytest.approx(1)


def test_handling_goes_through_the_decoder(result, predictor, digits):
    rule, images = predictor.manifest.decode, map(Image.fromarray, digits[0][:300])
    files = [saved(image.resize((56, 56), Image.Resampling.BICUBIC), "PNG") for image in images]
    answers = predictor.predict(np.stack([decode(file, rule) for file in files]))
    assert result.handling["enlarged"].flagged["demur"].count == sum(a.ood for a in answers)


def test_a_photo_is_handled_upright_and_at_a_bounded_size(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (1200, 600)).save(tmp_path / "photo.jpg", exif=exif)
    sample = Sample(tmp_path / "photo.jpg", "", b"", frozenset())
    rule = DecodeRule(width=50, height=50, channels=3, crop=0.5)
    assert whole_frame(sample, rule).size == (200, 400)


def test_fitted_kinds_are_apart_and_ece_is_a_mean_over_cells(result):
    found = result.corruptions
    assert (found.published, found.images) == (False, 12)
    assert list(found.fitted.by_kind) == ["fog"]
    assert set(found.unseen.by_kind) == set(KINDS) - {"fog"}
    cells = [cell for kind in found.unseen.by_kind for cell in found.cells[kind].values()]
    mean = np.mean([cell.figures["scaled"]["ece"] for cell in cells])
    assert found.unseen.quality["ece"].scaled.value == pytest.approx(mean)
    assert found.unseen.by_severity[5].deferred > found.unseen.by_severity[1].deferred


def test_a_heavy_or_a_small_fit_corrupts_fewer_images(monkeypatch):
    small, large = (DecodeRule(width=side, height=side, channels=3) for side in (32, 224))
    monkeypatch.setattr(
        "demur.training.evaluation.assessment.side_experiment_size", side_experiment_size
    )
    assert [corrupted_images_in_fit(small, images) for images in (60_000, 11_000, 300)] == [
        200,
        50,
        0,
    ]
    assert corrupted_images_in_fit(large, 60_000) == 40


def test_the_page_stands_alone_and_holds_no_image_or_path(out, result):
    html = (out / "report.html").read_text("utf-8")
    page = Page(html)
    assert html == render(result)
    assert "not comparable with published" in page.text
    assert "Kinds used in fitting" in page.text
    assert "svg" in page.tags
    assert not {"img", "script", "link"} & set(page.tags)
    assert not re.search(r"https?:|url\((?!#)", html)
    assert str(out.parent) not in html + (out / "result.json").read_text("utf-8")


def test_names_stay_text_and_broken_promises_lead(write_variant, digits, tmp_path, monkeypatch):
    model = write_variant(tmp_path / "model", classes=HOSTILE)
    for number, (image, label) in enumerate(zip(*(x[:60] for x in digits), strict=True)):
        folder = tmp_path / "<b>data" / HOSTILE[(label + (number < 20)) % 10]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"<i>{number}.png")
    monkeypatch.chdir(tmp_path)
    run(model, "<b>data", "--examples", 4, "--corrupted-images", 0, "--class-coverage", 0.9)

    out = tmp_path / "reports" / "model--b-data"
    page = Page((out / "report.html").read_text("utf-8"))
    assert all(name in page.text for name in (*HOSTILE, "<b>data", "/<i>"))
    assert page.tags.count("img") == 8
    assert "script" not in page.tags
    assert "promises are broken on 60 test images" in page.text
    examples = json.loads((out / "report.json").read_text("utf-8"))["examples"]
    wrong = examples["most_confidently_wrong"]
    assert all(int(re.search(r"<i>(\d+)", each["name"])[1]) < 20 for each in wrong)
    assert wrong[0]["confidence"] > wrong[-1]["confidence"]


def test_classes_match_by_name_and_one_image_is_enough(digits, tmp_path):
    unseen = np.roll(digits[0][digits[1] == 7][1:2], 1, axis=2)  # The fit read the original.
    np.savez(tmp_path / "one.npz", x=unseen, y=["7"])
    found = measure(SHIPPED, tmp_path / "one.npz", max_miss={"3": 0.1})
    assert [(row.name, row.accuracy["demur"]) for row in found.classes] == [("7", 1)]
    assert found.promise("max_miss").standing == "untested"
    assert found.promise("max_error").standing == "too few images"
    html = render(found)
    assert "They are too few to test every one." in html
    assert not re.search(r'class="[^"]*good|\bkept\b', html)


def test_calibrating_drops_the_report_and_records_its_images(
    write_variant, digits, tmp_path, capsys
):
    np.savez(tmp_path / "traffic.npz", x=digits[0][50:450], y=digits[1][50:450])
    np.savez(tmp_path / "all.npz", x=digits[0][:500], y=digits[1][:500])
    seen = SeenImages.of(Dataset("", read_npz(tmp_path / "all.npz").train[:20]), [])
    old = write_variant(tmp_path / "old", {"report.html": b"old", "seen.npz": seen.to_bytes()})
    new = tmp_path / "new"
    main(
        [
            "calibrate",
            *map(
                str, [old, "--data", tmp_path / "traffic.npz", "--out", new, "--max-error", "auto"]
            ),
        ]
    )
    assert "report.html described the old thresholds" in capsys.readouterr().err
    assert list(read_extras(new, read_bundle(new).manifest)) == ["seen.npz"]
    assert measure(new, tmp_path / "all.npz").images.count == 500 - 20 - 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json", "model/result.json"], "would lie in the bundle"),
        (["--html", "model/reports/report.html"], "would lie in the bundle"),
        (["--json", "."], "is a folder"),
        (["--json", "report.html"], "would both be"),
        (["--json", "unlabelled.npz/result.json"], "Cannot write"),
        (["--ood", "nowhere"], "There is no nowhere. --ood takes"),
        (["--data", "unlabelled.npz"], "5 images of unlabelled have no label"),
        (["--data", "pets.npz"], r"no class \['cat'\]"),
        (["--cifar-c", "nowhere"], "Cannot read nowhere/labels.npy"),
    ],
)
def test_mistakes_get_one_line(write_variant, data, digits, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    np.savez("unlabelled.npz", x=digits[0][:5])
    np.savez("pets.npz", x=digits[0][:5], y=["cat"] * 5)
    with pytest.raises(SystemExit, match=message) as stopped:
        run(write_variant(tmp_path / "model"), data, *flags)
    assert "\n" not in str(stopped.value)
    assert not (tmp_path / "reports").exists()


def test_the_report_opens_with_the_cost_and_the_gain_and_offers_other_rates(result, bundle):
    text = Page(render(result)).text
    deferred = round(100 * result.deferral.deferred.value)
    assert re.search(
        rf"Of 100 images, {deferred} go\w* to a person; of the other {100 - deferred}, ", text
    )
    for other in result.other_rates:
        predictor = Predictor(bundle, Rates(max_error=other.rate), "cpu")
        rows, promises = bundle.calibration.rows, predictor.promises
        unsure = rows.confidence < np.float64(promises.max_error.threshold)
        count = np.sum(unsure | (rows.ood_score > np.float64(promises.ood_rate.threshold)))
        assert f"({count:,} of 5,000)" in text


def test_an_uncertified_promise_is_never_kept(bundle, data, tmp_path):
    manifest = bundle.manifest.model_copy(update={"caveats": [Caveat(kind="perhaps_seen")]})
    write_bundle(tmp_path / "few", replace(bundle, manifest=manifest), {})
    found = measure(tmp_path / "few", data)
    assert found.promise("ood_rate").standing == "not certified"
    assert "(not certified)" in cost_and_gain(found)


@pytest.mark.slow
@needs_chromium
def test_every_verdict_is_in_view_on_a_narrow_screen_and_handling_breaks_no_promise(result):
    with browsing(None) as context, watched_page(context) as page:
        page.set_content(render(result))
        for width in (768, PHONE["width"]):
            page.set_viewport_size({"width": width, "height": 800})
            edges = page.locator(".badge:visible").evaluate_all(
                "badges => badges.map(badge => badge.getBoundingClientRect().right)"
            )
            assert 0 < max(edges) <= width
        assert "Promised" not in page.locator("table", has_text="Handling").inner_text()
