"""Labelled images, and their pixels as the service would see them."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from demur.errors import DataError, InputError
from demur.images.bit_depth import FULL_DEPTH
from demur.images.decoding import DecodeRule, pixels_of, to_pixels
from demur.images.files import as_text
from demur.inference.devices import available_cores
from demur.promises.evidence import FOREIGN_LABEL, NO_LABEL, SKIPPED_LABEL, Origin, label_indices
from demur.tensors import Integers, Pixels

Item = TypeVar("Item")

MAX_IMAGES = 2_000_000  # In one data set. ImageNet has 1.4 million.


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    source: Path | Pixels
    label: str
    digest: bytes  # Of the content: the key to cached features.
    group_keys: frozenset[object]  # Copies of one picture, and shots of one object, share one.
    origin: Origin = field(default=Origin.PERHAPS_SEEN, kw_only=True)  # See `Dataset.with_origins`.
    time: float = field(default=0, kw_only=True)

    @property
    def rank(self) -> tuple[Origin, float]:
        """Among the shots of one object, the lowest stands for all."""
        return self.origin, -self.time

    def has_class(self, known: Sequence[str] = ()) -> bool:
        """`foreign` is a class only if it is `known` as one."""
        is_foreign = self.label.lower() == FOREIGN_LABEL and self.label not in known
        return not is_foreign and self.label not in (NO_LABEL, SKIPPED_LABEL)

    def pixels(self, rule: DecodeRule) -> Pixels:
        if not isinstance(self.source, Path):
            return to_pixels(Image.fromarray(self.source), rule)
        try:
            return pixels_of(self.source, rule)
        except InputError as error:
            raise DataError(f"{self.source} became unreadable during the fit: {error}") from error


Shots = list[Sample]  # The images of one object, which count as one and stay together.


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
    unclassed: list[Sample] = field(default_factory=list)  # Foreign or skipped, if set aside.
    # The answers for a capture folder's audit, each after its bundle and its time.
    served: list[tuple[str, float, Any]] = field(default_factory=list)
    named_as: str | None = None  # The part, if all the images lie in one folder such as `val`.
    good: str | None = None  # In inspection, the class of the good parts.

    @property
    def samples(self) -> list[Sample]:
        return self.train + self.validation + self.test

    @property
    def classes(self) -> list[str]:
        return natural_order({sample.label for sample in self.samples})

    def mapped(self, change: Callable[[list[Sample]], list[Sample]]) -> Self:
        train, validation, test = map(change, (self.train, self.validation, self.test))
        return replace(self, train=train, validation=validation, test=test)

    def with_origins(self, is_new: bool = True, all_new: bool = False, dated: bool = True) -> Self:
        """`is_new` says that the backbone has not seen undivided data, and `all_new` any at all.

        If they are `dated`, images that are no captures count as taken now, and else as the first.
        """
        now, origin = time.time() * dated, Origin.PERHAPS_SEEN
        if all_new or self.named_as in ("validation", "test"):
            origin = Origin.HELD_OUT
        elif self.validation or self.test or self.named_as:
            origin = Origin.TRAIN
        elif is_new:
            origin = Origin.HELD_OUT

        def placed(sample: Sample, origin: Origin) -> Sample:
            """A capture's name says more than its folder, unless that is the training part."""
            is_audit = sample.origin == Origin.AUDIT and origin != Origin.TRAIN
            if is_audit or sample.origin == Origin.DEFERRED:
                origin = sample.origin
            return replace(sample, origin=origin, time=sample.time or now)

        held_out = self.mapped(lambda part: [placed(each, Origin.HELD_OUT) for each in part])
        return replace(held_out, train=[placed(each, origin) for each in self.train])

    def to_test_on(self) -> Self:
        """Only its last part is held out: a model may have been tuned on `val`."""
        earlier = replace(self, train=self.train + self.validation, validation=[])
        return replace(earlier if self.test else self, named_as=None).with_origins()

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


def labels_of(samples: Sequence[Sample], classes: Sequence[str]) -> Integers:
    return label_indices((sample.label for sample in samples), classes)


def flatten(lists: Sequence[list[Item]]) -> list[Item]:
    return [item for each in lists for item in each]


def group_shots(dataset: Dataset) -> tuple[list[Shots], list[Shots], list[Shots]]:
    """The objects of train, validation and test. One in several parts goes to the earliest."""
    samples = dataset.samples
    linked = DisjointSet(range(len(samples)))
    first_with: dict[object, int] = {}
    for position, sample in enumerate(samples):
        for group_key in sample.group_keys:
            if (first := first_with.setdefault(group_key, position)) != position:
                linked.merge(first, position)
    parts: tuple[list[Shots], list[Shots], list[Shots]] = ([], [], [])
    for positions in sorted(map(sorted, linked.subsets())):
        part = (positions[0] >= len(dataset.train)) + (
            positions[0] >= len(samples) - len(dataset.test)
        )
        parts[part].append([samples[position] for position in positions])
    return parts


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
