import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from demur.bundle import folder as folders
from demur.bundle.folder import (
    locate,
    read_bundle,
    read_extras,
    write_bundle,
)
from demur.errors import BundleError
from demur.inference.predictor import Predictor
from tests.conftest import ROOT, SHIPPED


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SHIPPED, tmp_path / "bundle")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_written_bundle_reads_back(tmp_path, bundle):
    write_bundle(tmp_path / "new" / "bundle", bundle, {"notes.txt": b"x"})
    again = read_bundle(tmp_path / "new" / "bundle")
    assert again.graph == bundle.graph
    assert (again.calibration.rows.ood_score == bundle.calibration.rows.ood_score).all()
    assert "notes.txt" in again.manifest.checksums


def test_a_bundle_of_format_1_opens_whole_and_answers_as_it_did():
    folder = ROOT / "tests" / "fixtures" / "format-1"
    bundle = read_bundle(folder)
    extras = {"backbone.onnx", "module.safetensors", "report.html", "seen.npz"}
    assert set(read_extras(folder, bundle.manifest)) == extras
    image = (np.arange(64).reshape(1, 8, 8, 1) * 37 % 80 + 20).astype(np.uint8)
    image[0, 3] += 70
    predictor = Predictor(bundle)
    [answer] = predictor.predict(image)
    assert (predictor.id, bundle.manifest.classes[answer.index]) == ("format-1@7af69a0b", "flat")
    assert (answer.ood_score, answer.reasons) == (pytest.approx(0.1558, abs=1e-3), [])


def test_serving_needs_no_weights_files(folder):
    for path in folder.glob("*.safetensors"):
        path.unlink()
    assert read_bundle(folder).manifest.classes == list("0123456789")


@pytest.mark.parametrize("name", ["model.onnx", "calibration.npz"])
def test_a_damaged_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-1])
    with pytest.raises(BundleError, match=f"{name} does not match its checksum"):
        read_bundle(folder)


def test_a_newer_format_asks_for_an_upgrade(folder):
    edit_manifest(folder, format_version=99, classes="changed beyond recognition")
    with pytest.raises(BundleError, match=r"version 99.*Upgrade"):
        read_bundle(folder)


def test_a_manifest_that_does_not_describe_its_graph_is_refused(folder):
    edit_manifest(folder, classes=["cat", "dog"])
    with pytest.raises(BundleError, match="does not describe its graph"):
        Predictor(read_bundle(folder))


@pytest.mark.parametrize("atomic_swap", [True, False])
def test_a_new_bundle_replaces_the_old_and_leaves_nothing(folder, bundle, monkeypatch, atomic_swap):
    if not atomic_swap:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    write_bundle(folder, bundle, {})
    assert set(contents(folder)) == {
        "manifest.json",
        "model.onnx",
        "calibration.npz",
        "explanation.npz",
    }
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_old_bundle(folder, bundle, monkeypatch, failure):
    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((KeyboardInterrupt, BundleError)):
        write_bundle(folder, bundle, {})
    assert contents(folder) == contents(SHIPPED)
    assert list(folder.parent.iterdir()) == [folder]


def test_files_that_are_no_part_of_a_bundle_are_never_replaced(folder, bundle):
    (folder / "thesis.docx").write_text("my only copy")
    with pytest.raises(BundleError, match=r"thesis\.docx"):
        write_bundle(folder, bundle, {})
    assert (folder / "thesis.docx").exists()


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_a_shipped_bundle_is_whole_and_holds_no_path_of_any_machine(name):
    folder = ROOT / "models" / name
    bundle = read_bundle(folder)
    assert Predictor(bundle).promises.max_error.certified
    assert bundle.explanation
    assert {"features.npz", "seen.npz"} < read_extras(folder, bundle.manifest).keys()
    assert len(bundle.graph) < 5_000_000
    for content in contents(folder).values():
        assert b"site-packages" not in content
        assert bytes(ROOT) not in content


def test_a_name_finds_the_shipped_bundle_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mnist").mkdir()  # Somebody's images.
    assert locate(Path("mnist")) == SHIPPED
    assert locate(Path("models/mnist")) == Path("models/mnist")


def test_a_bundle_of_that_name_here_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SHIPPED, "mnist")
    assert locate(Path("mnist")) == Path("mnist")


def test_a_bundle_of_format_2_opens_whole_and_answers_as_it_did():
    folder = ROOT / "tests" / "fixtures" / "format-2"
    bundle = read_bundle(folder)
    assert len(read_extras(folder, bundle.manifest)) == 5
    predictor = Predictor(bundle)
    [answer] = predictor.predict(np.full((1, 8, 8, 1), 60, np.uint8))
    assert (bundle.manifest.method, predictor.id) == ("cross-fit", "format-2@ab2067ba")
    assert (answer.ood_score, answer.reasons) == (
        pytest.approx(8.422, rel=1e-3),
        ["ood", "low_confidence"],
    )


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("format-1", ["perhaps_seen"]), ("updated-2", ["perhaps_seen", "mixed"])],
)
def test_a_released_bundle_is_converted_whole_and_is_no_longer_falsely_certified(
    name, kinds, tmp_path
):
    folder = ROOT / "tests" / "fixtures" / name
    bundle = read_bundle(folder)
    write_bundle(tmp_path, bundle, read_extras(folder, bundle.manifest))
    again = read_bundle(tmp_path)
    assert [caveat.kind for caveat in again.manifest.caveats] == kinds
    assert Predictor(again).promises == Predictor(bundle).promises
    assert not any(promise.certified for _, _, promise in Predictor(again).promises.each())
    before, after = (
        safetensors.numpy.load_file(f / "module.safetensors") for f in (folder, tmp_path)
    )
    assert len(before) == len(after)
    assert {name.partition(".")[0] for name in after} == {"folds", "calibrator"}
    centre = after["folds.0.scorers.ood_components.by_class.centre"]
    assert (centre == before["evidence.senses.novelty.by_class.centre"]).all()


@pytest.mark.parametrize(
    "sentence",
    [
        "The promises rest on 1,060 earlier images and 4 new ones, and hold for traffic in that "
        "mix.",
        "The promises say nothing of ['a, b', \"it's\"]: no calibration image showed them.",
        "Something that a person wrote.",
    ],
)
def test_a_released_caveat_keeps_its_meaning(sentence, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-2", tmp_path / "bundle")
    edit_manifest(folder, caveats=[sentence])
    assert [*map(str, read_bundle(folder).manifest.caveats)] == [sentence]


def test_a_write_deletes_what_a_killed_one_left_and_nothing_of_one_under_way(tmp_path):
    script = (
        "import os, pathlib, sys; from demur.bundle.folder import replace_folder;"
        "os.fsync = lambda _: (print(flush=True), input());"
        "replace_folder(pathlib.Path(sys.argv[1]), {'a': b'a'})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "killed"], **pipes) as writer:
        writer.stdout.readline()
        folders.replace_folder(tmp_path / "other", {"b": b"b"})
        assert len(list(tmp_path.glob(".killed.*/a"))) == 1
        writer.kill()
    folders.replace_folder(tmp_path / "other", {"b": b"b"})
    assert [path.name for path in tmp_path.iterdir()] == ["other"]
