"""Labelled images, and their pixels as the service would see them."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from demur.errors import DataError, InputError
from demur.images.bit_depth import FULL_DEPTH
from demur.images.decoding import DecodeRule, pixels_of, to_pixels
from demur.images.files import as_text, was_deferred
from demur.inference.devices import available_cores
from demur.tensors import Integers, Pixels

Item = TypeVar("Item")

NO_LABEL = ""
MAX_IMAGES = 2_000_000  # In one data set. ImageNet has 1.4 million.

FOREIGN = "foreign"  # The folder for images of none of the model's classes.


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    source: Path | Pixels
    label: str
    digest: bytes  # Of the content: the key to cached features.
    group_keys: frozenset[object]  # Copies of one picture, and shots of one object, share one.

    @property
    def was_deferred(self) -> bool:
        """The service kept it for being hard, so it may be learnt from but proves nothing."""
        return isinstance(self.source, Path) and was_deferred(self.source)

    def pixels(self, rule: DecodeRule) -> Pixels:
        if not isinstance(self.source, Path):
            return to_pixels(Image.fromarray(self.source), rule)
        try:
            return pixels_of(self.source, rule)
        except InputError as error:
            raise DataError(f"{self.source} became unreadable during the fit: {error}") from error


@dataclass(frozen=True)
class Dataset:
    """The parts as the user gave them. Undivided data is all `train`."""

    name: str
    train: list[Sample]
    validation: list[Sample] = field(default_factory=list)
    test: list[Sample] = field(default_factory=list)
    bit_depth: int = FULL_DEPTH  # At which its 16-bit images are read.
    highest_value: int | None = None  # Among those, if it has any.
    skipped: int = 0  # Files that were listed, and are unreadable or have no label.

    @property
    def samples(self) -> list[Sample]:
        return self.train + self.validation + self.test

    @property
    def classes(self) -> list[str]:
        return natural_order({sample.label for sample in self.samples})

    def name_of(self, sample: Sample) -> str:
        """Enough to find it again, and no path of this machine."""
        if isinstance(sample.source, Path):
            return as_text(f"{sample.source.parent.name}/{sample.source.name}")
        parts = {"test": self.test, "val": self.validation, "train": self.train}
        part, samples = next((part, each) for part, each in parts.items() if sample in each)
        return f"{part if self.test or self.validation else 'x'}[{samples.index(sample)}]"


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers as numbers: 2 comes before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        pieces = re.split(r"([0-9]+)", name)
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name

    return sorted(names, key=key)


def label_indices(samples: Sequence[Sample], classes: Sequence[str]) -> Integers:
    index = {name: position for position, name in enumerate(classes)}
    return np.array([index[sample.label] for sample in samples], np.int64)


def spread(samples: Sequence[Item], count: int) -> list[Item]:
    """At most `count` samples, evenly spaced."""
    positions = np.linspace(0, len(samples) - 1, min(count, len(samples)))
    return [samples[int(position)] for position in positions]


def load_pixels(samples: Sequence[Sample], rule: DecodeRule) -> Pixels:
    """(N, height, width, channels). Only large files repay the cost of threads."""
    first = samples[0].source
    if not isinstance(first, Path) or first.stat().st_size < 20_000:
        return np.stack([sample.pixels(rule) for sample in samples])
    with ThreadPoolExecutor(available_cores()) as pool:
        return np.stack(list(pool.map(lambda sample: sample.pixels(rule), samples)))


def chunks(items: Sequence[Item], size: int = 64) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
