"""The whole path on a made-up line: good parts alone, review, an update, and a limit on escapes."""

import base64
import csv
import io
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect

import demur
from demur import cli
from demur.bundle.folder import REPORT, read_bundle, read_manifest
from demur.inference.predictor import Predictor
from demur.promises.evidence import GOOD
from demur.training.inspection import refit
from tests.harness.browser import browsing, needs_chromium, watched_page
from tests.harness.server import png, until
from tests.harness.threaded import serving

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_quick")]

WIDTH, HEIGHT, SPOT = 960, 96, 20
KINDS = {"rust": (200, 60, 0), "ink": (0, 0, 200), "moss": (0, 200, 0)}
KEY = {"authorization": "Bearer key"}


def part(seed, kind="good"):
    """A grey strip, and the centre of any spot on it."""
    random = np.random.default_rng([seed, len(kind)])
    coarse = Image.fromarray(random.integers(100, 160, (6, 60), np.uint8))
    pixels = np.array(coarse.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC).convert("RGB"))
    x, y = random.integers(WIDTH - SPOT), random.integers(HEIGHT - SPOT)
    if kind != "good":
        pixels[y : y + SPOT, x : x + SPOT] = KINDS[kind]
    return pixels, (x + SPOT / 2, y + SPOT / 2)


def write(folder, seeds, kind="good"):
    folder.mkdir(parents=True)
    for seed in seeds:
        Image.fromarray(part(seed, kind)[0]).save(folder / f"{seed}.png", compress_level=0)
    return folder


def run(*words):
    cli.main([*map(str, words)])


def untrained(name, folder):
    torch.manual_seed(0)
    weights = folder / f"{name}.safetensors"
    safetensors.torch.save_file(timm.create_model(name).state_dict(), weights)
    return "--backbone", f"timm:{name}", "--weights", weights, "--unseen"


def holds(region, point):
    x, y = point
    return region.x <= x <= region.x + region.width and region.y <= y <= region.y + region.height


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    root = tmp_path_factory.mktemp("line")
    first, second, captured = root / "first", root / "second", root / "captured"
    backbone = untrained("test_vit", root)
    good = write(root / "photos", range(70))
    run("fit", "--data", good, "--out", first, "--size", 48, 480, *backbone)
    app = demur.create_app(first, capture=captured, audit_rate=0, review_key="key")
    with TestClient(app, headers=KEY) as client:
        for kind, seed in [(kind, seed) for kind in ("rust", "ink") for seed in range(100, 105)]:
            answer = client.post("/predict", content=png(part(seed, kind)[0])).json()
            body = {"capture_id": answer["capture_id"], "label": kind, "new_class": True}
            client.post("/feedback", json=body).raise_for_status()
    shutil.rmtree(good)
    run("update", first, "--data", captured, "--out", second)
    later = root / "later"
    for kind, seeds in (("Good", range(200, 270)), ("rust", range(300, 315)), ("moss", range(15))):
        write(later / kind, seeds, kind.lower())
    return SimpleNamespace(first=first, second=second, later=later, backbone=backbone)


def test_good_parts_alone_find_a_small_defect_in_either_tile_and_invent_no_probability(line):
    model = demur.load(line.first)
    assert model.classes == ["good"]
    for seed in range(400, 412):
        pixels, spot = part(seed, "rust")
        answer = model.predict(pixels, explain=True)
        assert answer.reasons == ["ood"]
        assert holds(answer.explanation.regions[0], spot)
        assert answer.explanation.regions[0].width < WIDTH / 4
    nulls = answer.confidence, answer.probabilities, answer.uncertainty, answer.prediction_set
    assert nulls == (None,) * 4
    fresh = list(model.predict_many(part(seed)[0] for seed in range(500, 700)))
    assert np.mean([each.defer for each in fresh]) <= 0.11  # The limit with 70 parts is 0.088.
    passed = 500 + [each.defer for each in fresh].index(False)
    assert model.predict(part(passed)[0], explain=True).explanation.regions == []


def test_reviewed_defects_teach_their_kinds_and_another_kind_is_still_caught(line):
    model = demur.load(line.second)
    assert model.classes == ["good", "ink", "rust"]
    for kind in ("rust", "ink"):
        answers = list(model.predict_many(part(seed, kind)[0] for seed in range(400, 410)))
        assert sum(each.label == kind for each in answers) >= 8
        assert all(each.ood for each in answers)
    doubt = answers[0].uncertainty
    assert doubt.total == pytest.approx(doubt.mean_entropy + doubt.mean_kl, abs=1e-5)
    assert all(each.defer for each in model.predict_many(part(s, "moss")[0] for s in range(10)))


def test_defects_that_the_model_picked_certify_nothing_but_a_folder_does(line, tmp_path, capsys):
    with pytest.raises(demur.PromiseError, match="of different defects, and there are 0"):
        demur.load(line.second, max_escape={"good": 0.5})
    out = tmp_path / "third"
    command = "calibrate", line.second, "--data", line.later, "--out", out, "--max-escape=good=0.1"
    with pytest.raises(SystemExit, match="there are 0"):
        run(*command)
    assert "defers all the 30 defects" in capsys.readouterr().err
    run(*command, "--fair-defects")
    assert capsys.readouterr().out.strip().startswith("Of 100 defects, at most 10 pass")
    assert Predictor(read_bundle(out)).promises.max_escape["good"].certified


def test_unlabelled_images_never_set_the_threshold(line, tmp_path):
    with pytest.raises(SystemExit, match="Good parts alone go in a folder named good"):
        run("calibrate", line.first, "--data", line.later / "moss", "--out", tmp_path / "out")


def test_a_second_shot_in_a_later_update_is_the_same_part(line, tmp_path):
    """The folder's unnamed defects certify though the reviewers had named kinds."""
    old = line.second
    for shot in (0, 1):
        folder = write(tmp_path / f"{shot}/defects", range(10 + shot, 70, 10), "moss")
        flags = "--group-pattern", r"^\d", "--fair-defects", "--out", tmp_path / f"out-{shot}"
        run("update", old, "--data", folder, *flags)
        old = tmp_path / f"out-{shot}"
    assert np.sum(read_bundle(old).calibration.rows.label > GOOD) == 6


def test_a_broken_promise_is_the_headline(line, tmp_path, capsys):
    dirty = write(tmp_path / "good", range(700, 730), "rust")
    run("evaluate", line.first, "--data", dirty, "--json", tmp_path / "report.json")
    opening = "The promise is broken on these images: 30 of 30 good parts go to a person"
    assert capsys.readouterr().out.strip().startswith(opening)


def test_a_few_defects_wait_in_the_bundle_until_they_are_five(line, tmp_path, monkeypatch):
    monkeypatch.setattr(refit, "MAX_STORED_BYTES", 0)  # The defects are the last to go.
    write(tmp_path / "three/rust", range(3), "rust")
    write(tmp_path / "two/foreign", range(2), "ink")
    run("update", line.first, "--data", tmp_path / "three", "--out", tmp_path / "a")
    assert read_manifest(tmp_path / "a").classes == ["good"]
    more = "--data", tmp_path / "two", "--out", tmp_path / "b", "--ood-rate", "auto"
    run("update", tmp_path / "a", *more)
    bundle = read_bundle(tmp_path / "b")
    assert bundle.manifest.classes == ["good", "defect", "rust"]
    assert np.sum(bundle.calibration.rows.label == GOOD) == 45


def test_evaluate_and_compare_speak_of_good_parts_and_defects(line, tmp_path, capsys):
    report = tmp_path / "report.json"
    run("evaluate", line.first, "--data", line.later, "--json", report, "--examples", 2)
    found = json.loads(report.read_text())
    assert (found["good_deferred"]["of"], found["escaped"]["of"]) == (70, 30)
    assert found["auroc"]["value"] > 0.99
    assert list(found["kinds"]) == ["moss", "rust"]
    assert all(each["regions"] for each in found["examples"]["Defects that are caught"])
    assert "data:image/jpeg" in (tmp_path / REPORT).read_text()
    assert "data:image/jpeg" not in (line.first / REPORT).read_text()

    run("compare", line.first, line.second, "--data", line.later, "--json", report)
    measures = [each["name"] for each in json.loads(report.read_text())["measures"]]
    assert measures == ["Good parts sent to a person", "Defects that pass"]
    with pytest.raises(SystemExit, match="same good class"):
        run("compare", "mnist", line.second, "--data", line.later)


def test_predict_draws_the_deferred_and_leaves_empty_cells(line, tmp_path, capsys):
    image = line.later / "moss/3.png"
    run("predict", image, "--model", line.first, "--draw", tmp_path, "--format", "csv")
    [row] = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["defer"], row["confidence"], row["total"]) == ("true", "", "")
    drawn = np.asarray(Image.open(tmp_path / "3.boxes.deferred.jpg")).astype(int)
    _, across = np.nonzero(drawn[..., 0] - drawn[..., 2] > 100)
    assert across.min() < part(3, "moss")[1][0] < across.max()


@pytest.mark.parametrize("which", ["first", "second"])
def test_the_service_takes_an_inspection_everywhere(line, which, tmp_path):
    app = demur.create_app(getattr(line, which), capture=tmp_path, audit_rate=1, review_key="key")
    files = [png(part(600)[0]), png(part(601, "moss")[0])]
    texts = [base64.b64encode(each).decode() for each in files]
    with TestClient(app, headers=KEY) as client:
        answers = client.post("/predict/batch", json={"images": texts}).json()["results"]
        assert [each["defer"] for each in answers] == [False, True]
        tensor = {"name": "image", "datatype": "BYTES", "shape": [2], "data": texts}
        v2 = client.post(f"/v2/models/{which}/infer", json={"inputs": [tensor]}).json()
        outputs = {each["name"]: each["data"] for each in v2["outputs"]}
        assert outputs["defer"] == [False, True]
        assert ("confidence" in outputs) == (which == "second")
        for answer, label in zip(answers, ("good", "defect"), strict=True):
            body = {"capture_id": answer["capture_id"], "label": label}
            client.post("/feedback", json=body).raise_for_status()
        until(lambda: client.get("/model").json()["live"]["audit"]["labelled"] == 2)
        assert client.post("/review/labels?disputed=true").json()["items"] == []
        assert "Of 100 defects" in client.post("/review/promises").json()["remarks"][1]
        alarms = client.get("/model").json()["live"]["ood_rate"]
        assert (alarms["labelled"], alarms["wrong"]) == (1, 0)
        metrics = client.get("/metrics").text
        assert 'demur_drift{score="ood_score"}' in metrics
        assert ("demur_estimated_accuracy" in metrics) == (which == "second")


@needs_chromium
def test_the_pages_show_where(line, tmp_path):
    app = demur.create_app(line.first, capture=tmp_path, audit_rate=0, review_key="key")
    file = png(part(7, "rust")[0])
    with (
        serving(app) as address,
        browsing(f"http://{address}") as context,
        watched_page(context) as page,
    ):
        page.goto("/")
        expect(page.locator("#model")).to_contain_text("inspection")
        upload = {"name": "part.png", "mimeType": "image/png", "buffer": file}
        page.locator("input[type=file]").first.set_input_files(upload)
        expect(page.locator("#headline")).to_contain_text("unlike the good parts")
        expect(page.locator("#why figure.heat img")).to_be_visible()
        expect(page.locator("#classes")).to_be_hidden()

        context.request.post("/predict", data=file)
        page.goto("/review")
        page.fill("#key", "key")
        page.keyboard.press("Enter")
        expect(page.locator("#choices bdi")).to_have_text(["good", "defect"])
        page.keyboard.press("e")
        expect(page.locator("#why")).to_contain_text("It looks defective")
        shown = page.locator("#photo").get_attribute("src")
    picture = Image.open(io.BytesIO(base64.b64decode(shown.partition(",")[2])))
    assert (np.asarray(picture) > (200, 170, -1)).all(axis=2).any()  # The box is yellow.


def test_a_region_of_mvtecs_layout_with_a_convolutional_backbone_in_int8(tmp_path, capsys):
    data, out = tmp_path / "strips", tmp_path / "out"
    write(data / "train/good", range(30))
    write(data / "test/good", range(30, 35))
    write(data / "test/rust", range(5), "rust")
    write(data / "ground_truth/rust", range(2), "ink")
    flags = "--region", "480,0,480,96", "--size", 128, "--precision", "int8"
    run("fit", "--data", data, "--out", out, *flags, *untrained("test_resnet", tmp_path))
    said = capsys.readouterr()
    assert "Of 100 good parts, at most" in said.out
    assert "ground_truth" not in said.err
    model = demur.load(out)
    assert (model.classes, read_manifest(out).precision) == (["good"], "int8")
    pixels = part(40)[0]
    before = model.predict(pixels).ood_score
    pixels[:, :400] = 0
    assert model.predict(pixels).ood_score == before
    pixels[20:80, 700:780] = np.random.default_rng(0).choice([0, 255], (60, 80, 3)) * (1, 0, 1)
    assert holds(model.predict(pixels, explain=True).explanation.regions[0], (740, 50))
    with pytest.raises(demur.InputError, match="frames of 960 × 96"):
        model.predict(pixels.repeat(2, axis=0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-escape", "good=0.05"], "about 59 calibration images of different defects"),
        (["--max-error", "0.1"], "depends on how common defects are"),
        (["--crop", "0.9"], "--crop is for a classifier"),
        (["--region", "900,0,100,96"], "outside a frame of 960 × 96"),
    ],
)
def test_a_dry_run_refuses_what_the_fit_would(line, tmp_path, flags, message):
    given = "--data", line.later, "--good", "good", "--out", tmp_path / "out", *line.backbone
    with pytest.raises(SystemExit, match=message):
        run("fit", *given, "--dry-run", *flags)
