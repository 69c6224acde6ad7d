import struct
from urllib.error import URLError

import numpy as np
import pytest
from torchvision import datasets

from demur.data.arrays import read_npz
from demur.errors import DataError
from demur.images.decoding import DecodeRule, pixels_of

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture
def read(tmp_path):
    def read(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return read_npz(tmp_path / "data.npz")

    return read


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS[:, None]},
        {"X": IMAGES / 255, "Y": np.eye(3)[LABELS]},
        {"images": IMAGES.transpose(0, 3, 1, 2).astype(np.float32), "labels": LABELS * 1.0},
        {"x": IMAGES.astype(np.uint16) * 257, "y": LABELS.astype(str)},
    ],
)
def test_common_ways_to_save_arrays_read_alike(read, arrays):
    samples = read(**arrays).train
    assert (np.stack([sample.source for sample in samples]) == IMAGES).all()
    assert [sample.label for sample in samples] == list("012012")
    as_predicted = pixels_of(
        next(iter(arrays.values()))[0], DecodeRule(width=8, height=8, channels=3)
    )
    assert (as_predicted == IMAGES[0]).all()


def test_classes_name_the_labels(read):
    assert read(x=IMAGES, y=LABELS, classes=["ant", "bee", "cat"]).train[1].label == "bee"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES}, r"holds \['pictures'\]"),
        ({"x": IMAGES, "y": LABELS[:5]}, "6 images in `x`, 5 in `y`"),
        ({"x": IMAGES.reshape(6, -1), "y": LABELS}, r"shape \(6, 192\)"),
        ({"x": IMAGES / 128 - 1, "y": LABELS}, "before any normalisation"),
        ({"x": IMAGES, "y": LABELS / 2}, "fractions"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "objects are never loaded"),
    ],
)
def test_unusable_arrays_are_explained(read, arrays, message):
    with pytest.raises(DataError, match=message):
        read(**arrays)


def test_a_downloaded_set_is_read_through_torchvision(load, cache, digits):
    raw = cache.folder / "datasets" / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    images, labels = digits[0][:20], (np.arange(20) % 10).astype(np.uint8)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 20, 28, 28) + images.tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 20) + labels.tobytes()
        )
    dataset = load("fashion-mnist")
    assert (dataset.test[1].source == images[1]).all()
    assert dataset.test[1].label == "Trouser"


def test_a_failed_download_is_explained(load, monkeypatch):
    def offline(_):
        raise URLError("no network")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    with pytest.raises(DataError, match=r"Cannot download cifar10.*local copy"):
        load("cifar10")
