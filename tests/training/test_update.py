"""From one fit on: explanations, an update from reviewed captures, and the comparison."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fastapi.testclient import TestClient
from onnx import numpy_helper
from PIL import Image
from safetensors.numpy import load_file

import demur
from demur.bundle.folder import FEATURES, read_bundle
from demur.cli import main
from demur.commands.compare import REJECTED, Events, measure_class, paired_difference
from demur.promises.evidence import FOREIGN
from demur.training.module.stored_features import StoredFeatures
from tests.conftest import ROOT, SHIPPED
from tests.harness.server import png

SIDE = 48
AUTO = "--max-error", "auto", "--ood-rate", "auto"
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "<i>blue": (0, 0, 1)}


def run(*words):
    main(list(map(str, words)))


def photo(name, seed, light=0):
    """A spot of the class's colour on grey noise, and where it is."""
    random = np.random.default_rng([seed, list(COLOURS).index(name)])
    image = random.normal(80 + light, 12, (SIDE, SIDE, 3))
    row, column = random.integers(4, SIDE - 12, 2)
    image[row : row + 8, column : column + 8] += np.multiply(COLOURS[name], random.uniform(60, 110))
    return image.clip(0, 255).astype(np.uint8), (row + 4, column + 4)


def write_photos(folder, names, seeds, light=0):
    for name in names:
        (folder / name).mkdir(parents=True)
        for seed in seeds:
            Image.fromarray(photo(name, seed, light)[0]).save(folder / name / f"{seed}.png")
    return folder


def write_encoder(path):
    """Three stages of random filters that are wide enough to tell colours apart."""
    lines, weights, random = [], [], np.random.default_rng(0)
    for n, channels in enumerate((3, 12, 12)):
        filters = random.normal(0, 0.4, (12, channels, 1, 1)) * np.full((2, 2), 0.25)
        weights.append(numpy_helper.from_array(filters.astype(np.float32), f"w{n}"))
        lines += [f"c{n} = Conv<strides=[2,2]>(x{n}, w{n})", f"x{n + 1} = Relu(c{n})"]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> encoder (float[N,3,{SIDE},{SIDE}] x0) => '
        f"(float[N,12] y) {{ {' '.join(lines)} p = GlobalAveragePool(x3) y = Flatten(p) }}"
    )
    model.graph.initializer.extend(weights)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    """The old photos are gone, the light has changed, and a blue class has appeared."""
    root = tmp_path_factory.mktemp("loop")
    old, new, captured = root / "old", root / "new", root / "captured"
    photos = write_photos(root / "photos", ["red", "green"], range(50))
    flags = ["--backbone", write_encoder(root / "encoder.onnx"), "--mean", 0.4, "--std", 0.2]
    flags += ["--new-last-layer", "--heads", 1, "--thumbnails", "--corrupted-images", 0, "--unseen"]
    run("fit", "--data", photos, "--out", old, *flags)
    shutil.rmtree(photos)

    for audit_rate, names in ((1, ["red", "green"]), (0, ["<i>blue"])):
        app = demur.create_app(old, capture=captured, audit_rate=audit_rate, review_key="k")
        with TestClient(app, headers={"authorization": "Bearer k"}) as client:
            for name, seed in ((name, seed) for name in names for seed in range(100, 135)):
                answer = client.post("/predict", content=png(photo(name, seed, 60)[0])).json()
                body = {"capture_id": answer["capture_id"], "label": name, "new_class": True}
                client.post("/feedback", json=body).raise_for_status()
    run("update", old, "--data", captured, "--out", new, *AUTO)
    later = write_photos(root / "later", COLOURS, range(200, 230), 60)
    return SimpleNamespace(old=old, new=new, captured=captured, later=later)


@pytest.mark.slow
def test_an_explanation_finds_the_neighbours_and_the_cause(loop):
    model = demur.load(loop.old)
    [itself, *_] = model.predict(photo("green", 7)[0], explain=True).explanation.neighbours
    assert (itself.label, itself.name) == ("green", "green/7.png")
    assert itself.similarity > 0.999
    assert itself.thumbnail.startswith("data:image/jpeg")
    client, bright = TestClient(demur.create_app(loop.old)), png(photo("red", 0, 60)[0])
    plain, asked = (
        client.post(f"/predict{q}", content=bright).json() for q in ("", "?explain=true")
    )
    assert "another camera" in asked.pop("explanation")["summary"]
    assert asked == plain


@pytest.mark.slow
def test_stored_features_thumbnails_and_labels_open_whole(tmp_path):
    fixtures, corrected = ROOT / "tests" / "fixtures", "20261226T192640Z-a6b352ed1eb5"
    captured = shutil.copytree(fixtures / "labels-1", tmp_path / "captured")
    app = demur.create_app(fixtures / "updated-2", capture=captured, review_key="k")
    with TestClient(app, headers={"authorization": "Bearer k"}) as client:
        audit = client.get("/model").json()["live"]["audit"]
        reply = client.post("/feedback", json={"capture_id": corrected, "label": "red"}).json()
    assert [audit[name] for name in ("captured", "labelled", "skipped")] == [4, 2, 1]
    assert [entry["label"] for entry in reply["history"]] == ["green", "red"]

    run("update", fixtures / "updated-2", "--data", captured, "--out", tmp_path / "new")
    new = read_bundle(tmp_path / "new")
    assert len(new.manifest.familiar(new.calibration.rows)) == 64 + 1
    assert [caveat.kind for caveat in new.manifest.caveats] == ["stale"]
    explanation = demur.load(tmp_path / "new").predict(photo("red", 7)[0], explain=True).explanation
    assert explanation.neighbours[0].name == "red/7.png"


def test_a_released_bundle_explains_its_ood_score_alone():
    model = demur.load(ROOT / "tests" / "fixtures" / "format-1")
    answer = model.predict(ROOT / "examples" / "house.png", explain=True)
    explanation = answer.explanation
    assert (explanation.neighbours, explanation.heat_map) == ([], None)
    assert explanation.ood_components[0].fired == answer.ood


@pytest.mark.slow
def test_deferred_images_teach_and_only_the_audit_certifies(loop):
    bundle, model = read_bundle(loop.new), demur.load(loop.new)
    assert model.classes == ["green", "red", "<i>blue"]
    assert np.bincount(bundle.calibration.rows.label).tolist() == [35, 35]
    assert any("say nothing of ['<i>blue']" in caveat for caveat in model.caveats)
    for name in COLOURS:
        answers = list(model.predict_many(loop.later.glob(f"{name}/*")))
        assert np.mean([answer.label == name for answer in answers]) >= 0.9
    explanation = model.predict(photo("green", 7)[0], explain=True).explanation
    assert explanation.neighbours[0].name == "green/7.png"


@pytest.mark.slow
def test_a_second_update_takes_corrections_and_counts_no_image_twice(loop, tmp_path):
    (tmp_path / "fixed" / "red").mkdir(parents=True)
    Image.fromarray(photo("green", 7)[0]).save(tmp_path / "fixed" / "red" / "renamed.png")
    write_photos(tmp_path / "fixed", ["green"], range(48, 52))
    run("update", loop.new, "--data", tmp_path / "fixed", "--out", tmp_path / "third", *AUTO)
    stored = StoredFeatures.from_bytes((tmp_path / "third" / FEATURES).read_bytes())
    labels = [sample.label for sample in stored.samples]
    assert [labels.count(name) for name in COLOURS] == [86, 86, 35]
    assert len(read_bundle(tmp_path / "third").calibration.rows) == 70
    weights = load_file(tmp_path / "third" / "module.safetensors")
    [odds, *_] = (np.exp(each) for name, each in weights.items() if name.endswith("log_odds"))
    assert odds == pytest.approx([1, 1, 0.8 * 86 / 35], rel=0.03)  # A fifth is the fold's own.


@pytest.mark.slow
def test_an_update_reports_on_the_images_since_the_change(loop):
    report = (loop.new / "report.html").read_text("utf-8")
    assert demur.load(loop.new).id in report
    assert "Scored: 70 " in report


@pytest.mark.slow
def test_images_marked_as_foreign_teach_this_update_and_the_next(loop, tmp_path):
    marked = write_photos(tmp_path / "marked", ["<i>blue"], range(20))
    (marked / "<i>blue").rename(marked / "foreign")
    run("update", loop.old, "--data", marked, "--out", tmp_path / "second")
    second = read_bundle(tmp_path / "second")
    assert (second.manifest.since, len(second.calibration.rows)) == (0, 100)

    more = write_photos(tmp_path / "more", ["red", "green"], range(400, 420))
    write_photos(more, ["<i>blue"], [500]).joinpath("<i>blue").rename(more / "foreign")
    run("update", tmp_path / "second", "--data", more, "--out", tmp_path / "third", "--unseen")
    assert np.sum(read_bundle(tmp_path / "third").calibration.rows.label == FOREIGN) == 1
    assert "more, marked as foreign" in (tmp_path / "third" / "report.html").read_text("utf-8")
    answer = demur.load(tmp_path / "third").predict(photo("<i>blue", 99)[0], explain=True)
    assert answer.ood
    assert "reviewers marked as foreign" in answer.explanation.summary


@pytest.mark.slow
def test_compare_passes_a_gain_and_rejects_a_loss(loop, tmp_path, capsys):
    run("compare", loop.old, loop.new, "--data", loop.captured, "--allow-looser")
    printed = capsys.readouterr()
    assert "On 70 images" in printed.out
    assert "Left out: 35 that were captured for being deferred" in printed.err

    with pytest.raises(SystemExit) as stop:
        run("compare", loop.new, loop.old, "--data", loop.later, "--json", tmp_path / "c.json")
    comparison = json.loads((tmp_path / "c.json").read_text())
    assert stop.value.code == REJECTED
    assert comparison["measures"][0]["difference"]["high"] < -0.15
    assert any(text.startswith("Accuracy on '<i>blue'") for text in comparison["objections"])
    first = comparison["changed"][0]
    assert first["old"] == first["label"] != first["new"]


@pytest.mark.slow
def test_mistakes_are_named(loop, tmp_path):
    def refused(message, *words):
        with pytest.raises(SystemExit, match=message):
            run("update", *words, "--out", tmp_path / "out")

    refused(
        "Run `demur fit` once more", ROOT / "tests" / "fixtures" / "format-1", "--data", loop.later
    )
    refused("No capture in", loop.old, "--data", ROOT / "tests" / "fixtures" / "capture-1")
    refused("those allow", loop.old, "--data", loop.captured, "--max-error", 0.02)
    refused("have no label", loop.old, "--data", loop.later / "red")
    shutil.copytree(loop.later / "red", tmp_path / "typed" / "Red")
    refused("both the classes", loop.old, "--data", tmp_path / "typed")


def test_a_bundle_equals_itself_and_is_not_tried_on_its_own_images(data, digits, tmp_path, capsys):
    np.savez(tmp_path / "moved.npz", x=np.roll(digits[0][:100], 1, axis=1), y=digits[1][:100])
    run("compare", SHIPPED, SHIPPED, "--data", tmp_path / "moved.npz")
    assert "0 images changed" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0 images that can compare"):
        run("compare", SHIPPED, SHIPPED, "--data", data)


def test_flagging_foreign_images_breaks_no_promise(digits, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, *digits[0].shape[1:]), np.uint8)
    images = np.concatenate([np.roll(digits[0][:100], 1, axis=1), noise])
    labels = np.append(digits[1][:100], [10] * 40)
    np.savez(tmp_path / "mixed.npz", x=images, y=labels, classes=[*"0123456789", "foreign"])
    run("compare", SHIPPED, SHIPPED, "--data", tmp_path / "mixed.npz", "--json", tmp_path / "c")
    comparison = json.loads((tmp_path / "c").read_text())
    [flagged] = (each for each in comparison["new_promises"] if each["name"] == "ood_rate")
    assert flagged["measured"]["value"] < 0.1
    assert (comparison["objections"], comparison["warnings"]) == ([], [])


@pytest.mark.parametrize(("called_defect", "blocks"), [(200, False), (100, True)])
def test_a_class_blocks_a_release_unless_the_old_bundle_gave_its_label_to_all(
    called_defect, blocks
):
    labels, old, new = (
        np.where(np.arange(200) < defects, "defect", "good") for defects in (100, called_defect, 70)
    )
    result = measure_class("defect", [old, new], labels, tolerance=0, tests=2)
    assert (result.difference.verdict, result.blocks_release) == ("worse", blocks)


def test_the_paired_interval_is_agresti_and_mins_and_covers():
    everyone = np.ones(100, bool)
    old, new = np.arange(100) < 70, (np.arange(100) >= 4) & (np.arange(100) < 86)
    margin = 1.959964 * np.sqrt(21 - 12**2 / 102) / 102
    found = paired_difference(Events(old, everyone), Events(new, everyone))
    assert found == pytest.approx((0.12, 12 / 102 - margin, 12 / 102 + margin))

    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        hardness, accepted = random.random(150), random.random((2, 150)) < [[0.9], [0.5]]
        sides = Events(hardness < 0.1, accepted[0]), Events(hardness < 0.15, accepted[1])
        _, low, high = paired_difference(*sides)
        covered += low <= 0.05 <= high
    assert covered >= 372
