from dataclasses import replace

import numpy as np
import pytest

from demur.data.arrays import array_samples
from demur.data.samples import Dataset
from demur.data.seen import SeenImages
from demur.errors import DataError
from demur.inference.predictor import Predictor
from demur.training.evaluation.robustness import evaluate_corruptions, read_cifar_c
from demur.training.evaluation.selection import select

pytestmark = pytest.mark.usefixtures("_quick")

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="module")
def named(bundle):
    """Its classes are not in the order of their names, which the files number them by."""
    manifest = bundle.manifest.model_copy(update={"classes": NAMES})
    return Predictor(replace(bundle, manifest=manifest), device="cpu")


@pytest.fixture
def originals(digits):
    return array_samples(digits[0][:60], [NAMES[label] for label in digits[1][:60]])


@pytest.fixture
def folder(originals, tmp_path):
    """Fog leaves the first four severities as they were, and blanks the last."""
    images = np.stack([sample.source for sample in originals])[..., None].repeat(3, axis=3)
    np.save(tmp_path / "fog.npy", np.concatenate([*[images] * 4, 0 * images]))
    labels = [sorted(NAMES).index(sample.label) for sample in originals]
    np.save(tmp_path / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    return tmp_path


def read(folder, named, test, used=(), count=None):
    selection = select(
        Dataset("", [], test=test), NAMES, SeenImages.of(Dataset("", list(used)), [])
    )
    return read_cifar_c(folder, named.manifest, selection, count)


def test_severities_and_labels_are_read_and_used_originals_left_out(folder, named, originals):
    found = evaluate_corruptions(named, read(folder, named, originals, used=originals[:25]), seed=0)
    accuracy = [cell.figures["demur"]["accuracy"] for cell in found.cells["fog"].values()]
    assert min(accuracy[:4]) > 0.9
    assert accuracy[4] < 0.3
    assert (found.published, found.images, found.doubts) == (True, 35, [])


def test_originals_that_cannot_be_matched_are_owned_up_to(folder, named, originals):
    found = evaluate_corruptions(named, read(folder, named, originals[::-1], count=20), seed=0)
    assert found.images == 20
    assert "could not be matched" in found.doubts[0]


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("labels", np.tile(np.arange(60), 5), "the other CIFAR"),
        ("labels", np.arange(300) % 7, "five times over"),
        ("snow", np.zeros((299, 8, 8, 3), np.uint8), r"must be uint8 of shape \(300,"),
        ("snow", np.array([{}]), "Cannot read .*snow.npy"),
    ],
)
def test_wrong_files_are_refused_before_any_scoring(folder, named, originals, name, array, message):
    np.save(folder / f"{name}.npy", array)
    with pytest.raises(DataError, match=message):
        read(folder, named, originals)
