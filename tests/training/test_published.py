import struct
from urllib.error import URLError

import numpy as np
import pytest
from torchvision import datasets

from training.errors import DataError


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
