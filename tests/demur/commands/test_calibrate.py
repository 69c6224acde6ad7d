import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from demur.bundle.folder import read_bundle
from demur.cli import main
from demur.errors import PromiseError
from demur.inference.predictor import Predictor
from demur.promises.evidence import FOREIGN
from demur.promises.rates import Rates
from tests.conftest import SHIPPED
from tests.harness.scraping import Scrape
from tests.harness.server import png, serve


@pytest.fixture(scope="module")
def grainy(digits):
    """Digits from a worse camera."""
    noise = np.random.default_rng(0).normal(0, 75, digits[0].shape)
    return (0.6 * digits[0] + noise).clip(0, 255).astype(np.uint8), digits[1]


@pytest.fixture
def calibrate(tmp_path, write_variant):
    """By default, a copy of the shipped bundle with no record of having seen these digits."""
    weights = {"backbone.safetensors": (SHIPPED / "backbone.safetensors").read_bytes()}
    unaware = write_variant(tmp_path / "old", weights)

    def calibrate(data, *flags, old=unaware, out="new"):
        if isinstance(data, dict):
            np.savez(tmp_path / "traffic.npz", **data)
            data = tmp_path / "traffic.npz"
        flags = flags if "--max-error" in flags else [*flags, "--max-error", "auto"]
        main(["calibrate", *map(str, [old, "--data", data, "--out", tmp_path / out, *flags])])
        return tmp_path / out

    return calibrate


def save_files(folder, images, labels, purpose="audit"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{number}.{purpose}.png")
    return folder


@pytest.mark.slow
def test_labelled_traffic_restores_the_promises_over_http(calibrate, grainy, predictor, capsys):
    images, labels = grainy
    new = calibrate(
        {"x": images[:2500], "y": labels[:2500]}, "--max-error", 0.05, "--max-miss", "1=0.05"
    )
    printed = capsys.readouterr()
    assert "Old promise" in printed.out
    assert "look foreign" in printed.err
    assert np.mean([answer.ood for answer in predictor.predict(images[2500:, :, :, None])]) > 0.5

    with serve(new) as server:
        answers = server.answers([png(image) for image in images[2500:]])
        model, metric = server.client.get("/model").json(), Scrape(server.client)
    accepted = np.array([not answer["defer"] for answer in answers])
    wrong = np.array([answer["index"] for answer in answers]) != labels[2500:]
    assert np.mean([answer["ood"] for answer in answers]) <= 0.01
    assert wrong[accepted].mean() <= 0.05 < wrong.mean()
    assert (wrong & accepted)[labels[2500:] == 1].mean() <= 0.05
    assert metric("demur_promised_rate", promise="max_miss:1") == 0.05
    assert model["promises"]["max_miss"]["1"]["certified"]
    assert "looked foreign" in model["caveats"][0]
    assert (new / "backbone.safetensors").read_bytes() == (
        SHIPPED / "backbone.safetensors"
    ).read_bytes()


def test_without_labels_only_the_ood_rate_and_a_capacity_are_certified(
    calibrate, grainy, predictor
):
    once = calibrate({"x": grainy[0][:400]})
    bundle = read_bundle(calibrate({"x": grainy[0][400:900]}, old=once, out="twice"))
    promises = Predictor(bundle).promises
    assert len(bundle.calibration.rows) == 500
    assert promises.ood_rate.certified
    assert promises.ood_rate.threshold > predictor.promises.ood_rate.threshold
    assert not promises.max_error.certified
    assert (promises.coverage.certified, promises.coverage.threshold) == (
        False,
        predictor.promises.coverage.threshold,
    )
    assert Predictor(bundle, Rates(max_defer=0.1)).promises.max_defer.certified
    with pytest.raises(PromiseError, match="had no labels"):
        Predictor(bundle, Rates(max_error=0.1))


def test_the_summary_says_how_much_of_a_rare_class_gets_through(calibrate, digits, capsys):
    kept = (digits[1] != 8) | (np.arange(5000) < 300)
    calibrate({"x": digits[0][kept], "y": digits[1][kept]})
    assert (
        f"'8' is rare and has no limit of its own: 0 of its {np.sum(digits[1][:300] == 8)}"
        in capsys.readouterr().out
    )


def test_images_marked_as_foreign_are_reported_and_not_learnt(calibrate, digits, tmp_path, capsys):
    folder = save_files(tmp_path / "sorted", digits[0][:400], digits[1][:400])
    save_files(folder, 255 - digits[0][:30], ["foreign"] * 30)
    bundle = read_bundle(calibrate(folder))
    assert 390 <= len(bundle.manifest.familiar(bundle.calibration.rows)) <= 400
    assert "The new bundle flags 30 of the 30" in capsys.readouterr().err
    with pytest.raises(PromiseError, match=r"alone defer 7\."):
        Predictor(bundle, Rates(max_defer=0.05))


def test_loose_images_beside_a_foreign_folder_calibrate_without_labels(calibrate, digits, tmp_path):
    folder = save_files(tmp_path / "audit", digits[0][:400], [""] * 400)
    save_files(folder, 255 - digits[0][:30], ["foreign"] * 30)
    calibration = read_bundle(calibrate(folder)).calibration
    assert (len(calibration.earlier), np.sum(calibration.rows.label == FOREIGN)) == (5000, 30)


def test_a_minority_of_foreign_images_gets_a_warning_and_a_caveat(calibrate, digits, capsys):
    bundle = read_bundle(calibrate({"x": np.vstack([digits[0][:400], 255 - digits[0][:100]])}))
    assert "many of these images look foreign" in capsys.readouterr().err
    assert "looked foreign" in str(bundle.manifest.caveats[0])


def test_a_half_sorted_sample_is_refused(calibrate, digits, tmp_path):
    folder = save_files(tmp_path / "audit", digits[0][:60], [*digits[1][:50], *[""] * 10])
    with pytest.raises(SystemExit, match="10 of the 60 images of audit have no label"):
        calibrate(folder)


def test_labels_that_the_model_gets_wrong_by_chance_or_worse_are_refused(calibrate, digits):
    with pytest.raises(SystemExit, match="near chance"):
        calibrate({"x": digits[0][:400], "y": (digits[1][:400] + 1) % 10})


def test_deferred_captures_never_calibrate_wherever_they_were_sorted(
    calibrate, digits, tmp_path, capsys
):
    folder = save_files(tmp_path / "sorted", digits[0][:350], digits[1][:350])
    save_files(folder, digits[0][350:352], digits[1][350:352], "deferred")
    assert len(read_bundle(calibrate(folder)).calibration.rows) == 350
    assert "Left out: 2 that were captured for being deferred" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("count", "first_label", "flags", "message"),
    [
        (10, 0, [], "at least 20"),
        (100, 0, [], r"--ood-rate 0\.01, the limit in force, .* 299"),
        (400, 5, [], r"no class \['10', "),
        (400, 0, ["--max-miss", "cat=0.1"], "no class 'cat'"),
    ],
)
def test_unusable_traffic_is_explained(calibrate, digits, count, first_label, flags, message):
    with pytest.raises(SystemExit, match=message):
        calibrate({"x": digits[0][:count], "y": digits[1][:count] + first_label}, *flags)


def test_the_old_bundle_is_never_overwritten(calibrate, digits):
    with pytest.raises(SystemExit, match="must be another folder"):
        calibrate({"x": digits[0]}, old=SHIPPED, out=SHIPPED)


@pytest.mark.slow
def test_calibrating_imports_no_torch_and_records_no_path(digits, tmp_path):
    save_files(tmp_path, digits[0][:350] // 2 * 2, ["unsorted"] * 350)
    flags = [
        "calibrate",
        str(SHIPPED),
        "--data",
        str(tmp_path / "unsorted"),
        "--out",
        str(tmp_path / "new"),
    ]
    code = f"import sys, demur.cli; demur.cli.main({flags}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    manifest = (tmp_path / "new" / "manifest.json").read_text()
    assert json.loads(manifest)["provenance"]["calibrated"]["labelled"] is False
    assert str(tmp_path) not in manifest


def test_images_that_the_bundle_was_fitted_on_do_not_calibrate(calibrate, digits, grainy, capsys):
    with pytest.raises(SystemExit, match=r"has 0 distinct .* Left out: 400 that served"):
        calibrate({"x": digits[0][:400], "y": digits[1][:400]}, old=SHIPPED)
    mixed = {"x": np.vstack([digits[0][:100], grainy[0][100:500]]), "y": digits[1][:500]}
    once = calibrate(mixed, old=SHIPPED)
    assert "Left out: 100 that served" in capsys.readouterr().err
    twice = calibrate(mixed, old=once, out="twice")  # To have calibrated before does no harm.
    assert [len(read_bundle(each).calibration.rows) for each in (once, twice)] == [400, 400]


def test_an_image_in_two_folders_counts_once(calibrate, grainy, tmp_path):
    folder = save_files(tmp_path / "sorted", grainy[0][:320], grainy[1][:320])
    save_files(folder, grainy[0][:40], [f"{label}/again" for label in grainy[1][:40]])
    save_files(folder, grainy[0][:20], (grainy[1][:20] + 1) % 10)
    rows = read_bundle(calibrate(folder)).calibration.rows
    assert (len(rows), np.sum(rows.label >= 0)) == (320, 300)


def test_auto_keeps_the_limit_if_it_can_and_wins_it_back_later(
    calibrate, digits, grainy, predictor
):
    def limit(folder):
        return Predictor(read_bundle(folder)).promises.max_error.rate

    loose = calibrate({"x": grainy[0][:400], "y": grainy[1][:400]})
    again = calibrate({"x": digits[0], "y": digits[1]}, old=loose, out="again")
    assert limit(again) == predictor.promises.max_error.rate < limit(loose)
