"""A folder of few photos and a backbone about other classes, from the fit to the answers."""

import contextlib
import io
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import demur
from demur.bundle.folder import read_bundle
from demur.cli import main
from demur.training.evaluation.results import OURS, Evaluation
from tests.harness import lenet_onnx
from tests.harness.scraping import Scrape
from tests.harness.server import png

pytestmark = pytest.mark.slow

NAMES = {3: "[bold]<i>three", 7: 'se"ven,\u00e9', 4: "four"}


@pytest.fixture(scope="module")
def fitted(digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    folders = {digit: root / "photos" / name for digit, name in NAMES.items()}
    for digit, folder in folders.items():
        folder.mkdir(parents=True)
        for number, image in enumerate(digits[0][digits[1] == digit][:60]):
            Image.fromarray(image).resize((84, 84)).convert("RGB").save(folder / f"{number}.jpg")
    (folders[3] / "5.jpg").rename(folders[7] / "misfiled.jpg")
    with Image.open(folders[4] / "1.jpg") as image:  # In its own class, it would count as a copy.
        image.point(lambda value: 0.93 * value).save(folders[3] / "darker.jpg")
    encoder = lenet_onnx.write(root / "encoder.onnx", ending="relu", batch=1, opset=11)
    flags = ["--data", root / "photos", "--backbone", encoder, "--out", root / "out"]
    flags += ["--mean", lenet_onnx.MEAN, "--std", lenet_onnx.STD, "--heads", 2, "--unseen"]
    with contextlib.redirect_stdout(io.StringIO()) as summary:
        main(["fit", *map(str, flags)])
    report = (root / "out" / "report.html").read_text("utf-8")
    return SimpleNamespace(
        out=root / "out", photos=root / "photos", summary=summary.getvalue(), report=report
    )


@pytest.fixture(scope="module")
def new(digits):
    """Images of each digit that the fit has not seen."""
    return lambda digit: [
        Image.fromarray(x).resize((84, 84)) for x in digits[0][digits[1] == digit][-100:]
    ]


def test_every_label_calibrates_and_the_method_is_named(fitted):
    model = TestClient(demur.create_app(fitted.out, device="cpu")).get("/model").json()
    assert (model["method"], model["calibration_images"]) == ("cross-fit", 181)
    assert model["promises"]["max_error"]["certified"]
    assert model["promises"]["max_error"]["threshold"] > 1 / 3
    for text in (model["scope"], fitted.summary, fitted.report):
        assert "checked by simulation" in text


def test_new_images_are_answered_and_an_unknown_class_is_flagged(fitted, new):
    model = demur.load(fitted.out, device="cpu")
    known = [(a, name) for d, name in NAMES.items() for a in model.predict_many(new(d))]
    assert np.mean([answer.label == name for answer, name in known]) > 0.95
    assert np.mean([answer.ood for answer, _ in known]) < 0.07
    assert np.mean([answer.ood for answer in model.predict_many(new(0))]) > 0.7


def test_the_summary_opens_with_the_cost_and_claims_no_test(fitted):
    assert fitted.summary.lstrip().startswith("Of 100 images, ")
    assert "no image is left to test the promises" in fitted.summary
    assert "With 3 classes left out in turn" in fitted.summary
    assert 'badge good">kept' not in fitted.report
    assert "<i>three" not in fitted.report
    assert "(certified)" not in fitted.report


def test_the_misfiled_image_and_the_near_duplicate_are_listed(fitted):
    assert "misfiled.jpg: labelled" in fitted.summary.partition("Likely label errors")[2]
    assert "misfiled.jpg" in fitted.report.partition('id="promises"')[0]
    [pair] = [
        line for line in fitted.summary.splitlines() if "darker.jpg" in line and " and " in line
    ]
    assert "four/1.jpg" in pair


def test_the_graph_has_nothing_that_cuda_hands_to_the_cpu(fitted):
    graph = onnx.load_from_string(read_bundle(fitted.out).graph).graph
    assert "Shape" not in {node.op_type for node in graph.node if node.name.startswith("head/")}


def test_limits_for_inspection_reach_the_answers_and_the_metrics(fitted, new):
    app = demur.create_app(fitted.out, device="cpu", accept_only="four", max_escape={"four": 0.05})
    with TestClient(app) as client:
        three, four = (
            client.post("/predict", content=png(np.asarray(new(d)[0]))).json() for d in (3, 4)
        )
        assert Scrape(client)("demur_promised_rate", promise="max_escape:four") == 0.05
    assert ("class_needs_review" in three["reasons"], four["reasons"]) == (True, [])
    assert four["model"] != demur.load(fitted.out, device="cpu", max_escape={"four": 0.05}).id


def test_the_fits_own_photos_cannot_calibrate_it(fitted, tmp_path):
    with pytest.raises(SystemExit, match="Left out: 181 that served to train"):
        main(
            [
                "calibrate",
                *map(str, [fitted.out, "--data", fitted.photos, "--out", tmp_path / "new"]),
            ]
        )


def test_the_fits_own_photos_are_evaluated_out_of_fold_beside_foreign_ones(
    fitted, digits, tmp_path
):
    np.savez(tmp_path / "zeros.npz", x=digits[0][digits[1] == 0][:50])
    flags = [fitted.out, "--data", fitted.photos, "--ood", tmp_path / "zeros.npz"]
    flags += ["--accept-only", "four", "--max-escape", "four=0.05", "--json", tmp_path / "r.json"]
    main(["evaluate", *map(str, flags)])
    found = Evaluation.model_validate_json((tmp_path / "r.json").read_text("utf-8"))
    rows = read_bundle(fitted.out).calibration.rows
    assert found.quality["nll"].demur.value == pytest.approx(-np.log(rows.label_probability).mean())
    assert {check.standing for check in found.promises} == {"untested"}
    assert found.foreign[0].detectors[OURS].auroc.value > 0.9
    assert {other.name for other in found.other_rates} == {"max_escape"}
    assert "Only answers of “four”" in (tmp_path / "report.html").read_text("utf-8")
