"""A certified promise is true of what follows: through the commands and HTTP alone, as users do."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import demur
from demur.cli import main
from tests.conftest import SHIPPED
from tests.harness import lenet_onnx
from tests.harness.server import png, until

pytestmark = pytest.mark.slow

CLASSES = "3589"
AUTO = "--max-error", "auto", "--ood-rate", "auto"


def run(*words):
    main(list(map(str, words)))


def refusal(*words):
    with pytest.raises(SystemExit) as stop:
        run(*words)
    return stop.value.code


def described(bundle):
    return TestClient(demur.create_app(bundle)).get("/model").json()


def save(folder, cases):
    for number, (image, label) in enumerate(cases):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{number}.png")
    return folder


@contextmanager
def serving(bundle, captured, **rates):
    app = demur.create_app(bundle, capture=captured, audit_rate=1, review_key="k", **rates)
    with TestClient(app, headers={"authorization": "Bearer k"}) as client:
        yield client


def review(bundle, captured, cases, **rates):
    """Serves the images, gives each its verdict unless that is None, and returns the live error."""

    def live():
        return client.get("/model").json()["live"]

    with serving(bundle, captured, **rates) as client:
        for image, label in cases:
            capture_id = client.post("/predict", content=png(image)).json()["capture_id"]
            verdict = {label: True} if label in ("foreign", "skip") else {"label": label}
            if label:
                body = {"capture_id": capture_id, "new_class": True, **verdict}
                client.post("/feedback", json=body).raise_for_status()
        given = sum(bool(label) for _, label in cases)
        until(lambda: sum(map(live()["audit"].get, ("labelled", "skipped"))) >= given)
        return live()


def measured(bundle, cases):
    """The share flagged, the share wrong among the accepted, and the share deferred."""
    answers = list(demur.load(bundle).predict_many(image for image, _ in cases))
    wrong = [a.label != y for a, (_, y) in zip(answers, cases, strict=True) if not a.defer]
    return (
        np.mean([a.ood for a in answers]),
        np.mean(wrong or 0),
        np.mean([a.defer for a in answers]),
    )


@pytest.fixture(scope="module")
def camera(digits):
    """Grainy digits, so that some are misread. No two calls give the same image."""
    random = np.random.default_rng(0)

    def camera(count, turn=0, shown=CLASSES, label=None):
        rows = random.choice(np.flatnonzero(np.isin(digits[1], [*map(int, shown)])), count)
        turned = np.stack([Image.fromarray(x).rotate(turn) for x in digits[0][rows]])
        images = random.normal(0.6 * turned, 70).clip(0, 255).astype(np.uint8)
        return [(x, label or str(y)) for x, y in zip(images, digits[1][rows], strict=True)]

    return camera


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    encoder = lenet_onnx.write(tmp_path_factory.mktemp("encoder") / "lenet.onnx", ending="relu")
    flags = [
        "--backbone",
        encoder,
        "--mean",
        lenet_onnx.MEAN,
        "--std",
        lenet_onnx.STD,
        "--heads",
        1,
    ]
    flags += ["--no-corrupted-copies", "--corrupted-images", 0]
    return lambda data, out, *more: run("fit", "--data", data, "--out", out, *flags, *more)


@pytest.fixture(scope="module")
def old(fit, camera, tmp_path_factory):
    root = tmp_path_factory.mktemp("plant")
    fit(save(root / "photos" / "val", camera(400)).parent, root / "old")
    return root / "old"


@pytest.fixture(scope="module")
def good_record(old, camera):
    review(old, old.with_name("captured"), camera(500))
    return old.with_name("captured")


@pytest.fixture
def captured(good_record, tmp_path):
    return shutil.copytree(good_record, tmp_path / "captured")


def test_after_a_change_only_todays_images_certify_and_no_limit_loosens_unasked(
    old, captured, camera, tmp_path, capsys
):
    new, update = tmp_path / "new", ("update", old, "--data", captured, "--out", tmp_path / "new")
    review(old, captured, camera(100, turn=60))
    message = refusal(*update)
    assert "the limit in force" in message
    assert "those allow" in message
    assert "--max-error auto" in message
    assert not new.exists()
    kept = tmp_path / "new-default-rates"
    assert not described(kept)["promises"]["max_error"]["certified"]
    later = save(tmp_path / "later", camera(80, turn=60))
    limit = f"--max-error {described(old)['promises']['max_error']['rate']:g}, the limit in force"
    assert limit in refusal("calibrate", kept, "--data", later, "--out", new)

    run(*update, *AUTO)
    model = described(new)
    flagged, wrong, _ = measured(new, camera(1500, turn=60))
    assert 60 <= model["calibration_images"] <= 100
    assert flagged <= model["promises"]["ood_rate"]["rate"]
    assert wrong <= model["promises"]["max_error"]["rate"]
    assert f"those allow {model['promises']['max_error']['rate']:g}." in message

    assert refusal("compare", old, new, "--data", captured) == 3
    assert "the new bundle promises less" in capsys.readouterr().out
    run("compare", old, new, "--data", captured, "--allow-looser")


def test_a_change_that_nobody_has_labelled_yet_stops_an_update(old, captured, camera, tmp_path):
    live = review(old, captured, [(image, None) for image, _ in camera(150, turn=60)])
    assert not any(rate.get("violated") for rate in live.values())
    assert "today's audit" in refusal("update", old, "--data", captured, "--out", tmp_path / "new")


def test_calibrate_holds_a_default_limit_or_stops(digits, tmp_path):
    noise = np.random.default_rng(0).normal(0, 75, digits[0][:500].shape)
    images = (0.6 * digits[0][:500] + noise).clip(0, 255).astype(np.uint8)
    np.savez(tmp_path / "noisy.npz", x=images, y=digits[1][:500])
    calibrate = "calibrate", SHIPPED, "--data", tmp_path / "noisy.npz", "--out", tmp_path / "new"
    assert "the limit in force" in refusal(*calibrate)
    run(*calibrate, "--max-error", "auto")
    assert described(tmp_path / "new")["promises"]["max_error"]["rate"] > 0.01


def test_plain_folders_certify_a_trained_model_only_if_they_are_said_to_be_new(
    fit, camera, tmp_path
):
    fit(photos := save(tmp_path / "photos", camera(120)), tmp_path / "doubted")
    promises = described(tmp_path / "doubted")["promises"]
    assert not any(promises[name]["certified"] for name in ("ood_rate", "max_error", "coverage"))
    with pytest.raises(SystemExit, match="--unseen"):
        fit(photos, tmp_path / "asked", "--max-error", 0.2)
    run("update", tmp_path / "doubted", "--data", photos, "--out", tmp_path / "new", "--unseen")
    assert described(tmp_path / "new")["promises"]["max_error"]["certified"]


def test_an_unchanged_audit_holds_the_limits_and_cannot_test_them(old, captured, tmp_path):
    new, report = tmp_path / "new", tmp_path / "comparison.json"
    run("update", old, "--data", captured, "--out", new)
    run("compare", old, new, "--data", captured, "--json", report, "--tolerance", 1)
    comparison = json.loads(report.read_text())
    assert {check["standing"] for check in comparison["new_promises"]} == {"untested"}
    assert "untested" not in {check["standing"] for check in comparison["old_promises"]}
    limits = [
        [check["rate"] for check in comparison[f"{side}_promises"]] for side in ("old", "new")
    ]
    assert limits[0] == limits[1]
    assert described(new)["calibration_images"] == 900


@pytest.fixture(scope="module")
def with_foreign(old, camera):
    """A fifth of the traffic is of no class, and much of that looks familiar."""

    def traffic(count):
        cases = camera(count * 4 // 5) + camera(count // 5, shown="01358", label="foreign")
        return [cases[row] for row in np.random.default_rng(count).permutation(len(cases))]

    live = review(old, old.with_name("foreign"), traffic(500))
    return old.with_name("foreign"), live, traffic(2500)


def test_foreign_images_count_towards_a_review_capacity(old, with_foreign, tmp_path):
    captured, _, later = with_foreign
    run("update", old, "--data", captured, "--out", tmp_path / "new", "--max-defer", 0.3)
    _, wrong, deferred = measured(tmp_path / "new", later)
    assert deferred <= 0.3
    assert wrong <= described(tmp_path / "new")["promises"]["max_error"]["rate"]


def test_an_accepted_foreign_image_is_wrong_everywhere(old, with_foreign, tmp_path):
    captured, live, later = with_foreign
    assert (served := live["max_error"])["violated"]
    assert refusal("compare", old, old, "--data", captured, "--json", tmp_path / "c.json") == 3
    run("evaluate", old, "--data", captured, "--json", tmp_path / "e.json", "--corrupted-images", 0)
    for file, part in (("c.json", "old_promises"), ("e.json", "promises")):
        checks = json.loads((tmp_path / file).read_text())[part]
        [found] = (check["measured"] for check in checks if check["name"] == "max_error")
        assert found["value"] == pytest.approx(served["wrong"] / served["labelled"], abs=0.02)
    run("calibrate", old, "--data", captured, "--out", tmp_path / "new", *AUTO)
    limit = described(tmp_path / "new")["promises"]["max_error"]["rate"]
    assert measured(tmp_path / "new", later)[1] <= limit


def test_a_train_folder_teaches_and_never_certifies(old, camera, tmp_path):
    save(tmp_path / "more" / "train", camera(90))
    save(tmp_path / "more" / "val", camera(60))
    run("update", old, "--data", tmp_path / "more", "--out", tmp_path / "new")
    assert described(tmp_path / "new")["calibration_images"] == 400 + 60
    alone = "--data", tmp_path / "more" / "train", "--out", tmp_path / "calibrated"
    assert "in a train or val part" in refusal("calibrate", old, *alone)


def test_a_caveat_stays_while_it_is_true(old, camera, tmp_path):
    save(tmp_path / "ones" / "train", camera(40, shown="1"))
    save(tmp_path / "ones" / "val", camera(8))
    save(tmp_path / "more" / "val", camera(8))
    run("update", old, "--data", tmp_path / "ones", "--out", tmp_path / "second")
    run("update", tmp_path / "second", "--data", tmp_path / "more", "--out", tmp_path / "third")
    assert any("say nothing of ['1']" in each for each in demur.load(tmp_path / "third").caveats)


def test_skipped_images_raise_the_live_bound(digits, tmp_path):
    cases = [(image, str(label)) for image, label in zip(*(x[:150] for x in digits), strict=True)]
    skipped = [(image, "skip") for image in digits[0][150:200]]
    review(SHIPPED, tmp_path, cases[:75] + skipped + cases[75:])
    assert review(SHIPPED, tmp_path, [])["max_error"]["upper"] > 0.25


def test_reviewed_labels_renew_a_proved_promise_and_an_update_says_that_it_is_lost(
    old, captured, tmp_path, capsys
):
    run("calibrate", old, "--data", captured, "--out", tmp_path / "proved", *AUTO)
    model = described(tmp_path / "proved")
    assert (model["method"], model["calibration_images"]) == ("split", 500)
    assert model["promises"]["max_error"]["certified"]
    run("update", tmp_path / "proved", "--data", captured, "--out", tmp_path / "new", *AUTO)
    assert "were proved on a split" in capsys.readouterr().err


def test_a_fit_takes_a_capture_folder_and_makes_no_class_of_foreign_images(
    fit, with_foreign, tmp_path
):
    captured, _, later = with_foreign
    fit(captured, tmp_path / "new")
    model = described(tmp_path / "new")
    assert (model["classes"], model["promises"]["max_error"]["certified"]) == (list(CLASSES), True)
    assert measured(tmp_path / "new", later)[1] <= model["promises"]["max_error"]["rate"]


@pytest.mark.parametrize("rates", [{"coverage": 0.9}, {"ood_rate": 0.02}, {"max_error": 0.01}])
def test_a_restart_with_other_rates_keeps_an_alarm(digits, tmp_path, rates):
    assert review(SHIPPED, tmp_path, [(x, "foreign") for x in digits[0][:20]])["audit"]["labelled"]
    assert review(SHIPPED, tmp_path, [], **rates)["max_error"]["violated"]


def test_an_image_with_two_labels_is_named_and_teaches_neither(old, camera, tmp_path, capsys):
    [(image, _)] = camera(1)
    save(tmp_path / "more" / "val", [(image, "3"), (image, "8"), *camera(10)])
    run("update", old, "--data", tmp_path / "more", "--out", tmp_path / "new")
    assert "3/0.png" in capsys.readouterr().err
    assert described(tmp_path / "new")["calibration_images"] == 410


def test_what_was_stale_stays_stale_through_later_renewals(old, captured, camera, tmp_path):
    turned = save(tmp_path / "turned" / "val", camera(120, turn=60))
    run("calibrate", old, "--data", turned, "--out", tmp_path / "calibrated", *AUTO)
    update = "update", tmp_path / "calibrated", "--data", captured, "--out", tmp_path / "new"
    assert "today's audit" in refusal(*update, *AUTO)


def test_later_labels_calibrate_without_the_foreign_images_of_an_update(
    old, with_foreign, camera, tmp_path
):
    captured = shutil.copytree(with_foreign[0], tmp_path / "captured")
    run("update", old, "--data", captured, "--out", tmp_path / "new", *AUTO)
    review(tmp_path / "new", captured, camera(60))
    run("calibrate", tmp_path / "new", "--data", captured, "--out", tmp_path / "proved", *AUTO)
    manifest = json.loads((tmp_path / "proved" / "manifest.json").read_text())
    assert manifest["provenance"]["calibrated"]["images"] <= 60
