"""Public data sets by name, downloaded once by torchvision."""

from pathlib import Path
from typing import Any

import numpy as np

from training.data.arrays import array_samples
from training.data.samples import Dataset, Sample
from training.errors import DataError

NAMES = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}


def read_published(name: str, folder: Path) -> Dataset:
    return Dataset(name, _read_part(name, folder, "train"), test=_read_part(name, folder, "test"))


def _read_part(name: str, folder: Path, part: str) -> list[Sample]:
    from torchvision import datasets  # Takes a second, which other data need not pay.

    which = {"split": part} if name == "svhn" else {"train": part == "train"}
    try:
        data: Any = getattr(datasets, NAMES[name])(folder, download=True, **which)
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"Cannot download {name} into {folder}: {' '.join(str(error).split())[:200]}. "
            "Without a network, give --data a local copy."
        ) from error
    if name == "svhn":
        return array_samples(data.data.transpose(0, 2, 3, 1), [str(y) for y in data.labels])
    names = list("0123456789") if name == "mnist" else data.classes
    return array_samples(np.asarray(data.data), [names[y] for y in np.asarray(data.targets)])
