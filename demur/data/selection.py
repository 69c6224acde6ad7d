"""Chooses the images that may fairly be scored or calibrated on, and records those a fit saw."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from demur.data.cache import Cache
from demur.data.files import THUMBNAIL, pixel_hash
from demur.data.samples import FOREIGN, NO_LABEL, Dataset, Sample, label_indices
from demur.data.sources import read_dataset
from demur.errors import BundleError, DataError
from demur.promises.evidence import UNLABELLED
from demur.tensors import OUTPUT_NAMES, Integers, Outputs
from demur.terminal import say, warn
from demur.training.options import DataOptions
from demur.training.splits import Shots, Splits, flatten, group_shots

SEEN = "seen.npz"
OUT_OF_FOLD = "out-of-fold.npz"

_HASH_BYTES = 6  # Among a million images, a new one passes for seen once in 280 million times.

Usage = Literal["own", "out of fold", "new", "used", "earlier part", "deferred", "repeat"]

_SENTENCES: dict[Usage, str] = {
    "own": "Scored: {:,} from the fit's own test split, which steered no choice and no threshold.",
    "out of fold": "Scored: {:,} of the fit's own, each by a fold that never saw it. They "
    "also set the fit's thresholds, so they cannot test the promises.",
    "new": "Scored: {:,} that the bundle has no record of having seen.",
    "used": "Left out: {:,} that served to train, to validate or to calibrate this bundle.",
    "earlier part": "Left out: {:,} in the train or val part, which the model may have seen.",
    "deferred": "Left out: {:,} that were captured for being deferred, and are no fair sample.",
    "repeat": "Left out: {:,} copies or further shots, as each object counts once.",
}
_NO_RECORD = (
    f"This bundle has no {SEEN}, the record of the images that it was made from. If any of these "
    "were among them, the figures flatter it."
)
MIN_IMAGES = 20


@dataclass(frozen=True)
class SeenImages:
    """`seen.npz`: short hashes by which a bundle knows the images that it was made from."""

    used: frozenset[int]  # By the fit: to train, to choose or to set thresholds.
    test: frozenset[int]
    recalibrated: frozenset[int] = frozenset()  # They may calibrate again, but not be scored.

    @classmethod
    def of(cls, dataset: Dataset, test: Sequence[Sample]) -> Self:
        return cls(hashes(set(dataset.samples) - set(test)), hashes(test))

    def including(self, samples: Iterable[Sample]) -> Self:
        return replace(self, recalibrated=self.recalibrated | hashes(samples))

    def to_bytes(self) -> bytes:
        """As the steps between sorted values, which compress."""
        steps = {
            k: np.diff(np.array([0, *sorted(each)], np.int64)) for k, each in vars(self).items()
        }
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **steps)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as steps:
                return cls(**{part: frozenset(steps[part].cumsum().tolist()) for part in steps})
        except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise BundleError(f"The bundle's {SEEN} is damaged: {error}") from error


@dataclass(frozen=True)
class OutOfFoldAnswers:
    """`out-of-fold.npz`: a cross-fit's own images can be scored fairly by these alone."""

    keys: Integers  # A hash of each image.
    outputs: Outputs

    @classmethod
    def of(cls, samples: Sequence[Sample], outputs: Outputs) -> Self:
        keys = np.array([min(hashes([sample])) for sample in samples])
        no_members = outputs.member_probabilities[:, :0]  # No report needs them.
        return cls(keys, replace(outputs, member_probabilities=no_members))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, keys=self.keys, **vars(self.outputs))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return cls(arrays["keys"], Outputs(**{name: arrays[name] for name in OUTPUT_NAMES}))

    def of_images(self, samples: Sequence[Sample]) -> tuple[list[Sample], Outputs]:
        """Those among `samples` that have an answer, and their answers."""
        by_key = {min(hashes([sample])): sample for sample in samples}
        rows = [row for row, key in enumerate(self.keys.tolist()) if key in by_key]
        outputs = Outputs(**{name: values[rows] for name, values in vars(self.outputs).items()})
        return [by_key[key] for key in self.keys[rows].tolist()], outputs


def hashes(samples: Iterable[Sample]) -> frozenset[int]:
    """Of pixels, so that an image is known under another name or in another lossless format."""
    return frozenset(
        int.from_bytes(each[:_HASH_BYTES]) for sample in samples for each in pixel_hashes(sample)
    )


def pixel_hashes(sample: Sample) -> list[bytes]:
    if isinstance(sample.source, Path) or not sample.source.size:  # They were found at its reading.
        return [group_key for group_key in sample.group_keys if isinstance(group_key, bytes)]
    return [pixel_hash(sample.pixels(THUMBNAIL))]


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    samples: list[Sample]  # One for each object. Any first few are a random sample.
    explanation: list[str]
    doubts: list[str] = field(default_factory=list)
    foreign: list[Sample] = field(default_factory=list)  # From the data's own `foreign` folder.
    out_of_fold: Outputs | None = None  # The samples' answers, if the bundle was fitted on them.


def select(
    dataset: Dataset,
    classes: Sequence[str],
    seen: SeenImages | None,
    answers: OutOfFoldAnswers | None = None,
) -> Selection:
    """The fit's test images wherever they lie, and new images in the data's last part.

    If there are none, those for which there are out-of-fold `answers`.
    """
    marked = {s for s in dataset.samples if s.label.lower() == FOREIGN and s.label not in classes}
    parts = group_shots(dataset)
    last = 2 if dataset.test else 1 if dataset.validation else 0
    counts: Counter[Usage] = Counter()
    chosen = []
    for number, objects in enumerate(parts):
        for shots in (shots for shots in objects if marked.isdisjoint(shots)):
            usage = _usage(shots, seen, in_last_part=number == last)
            if usage in ("own", "new"):
                chosen.append(shots)
                counts.update({usage: 1, "repeat": len(shots) - 1})
            else:
                counts[usage] += len(shots)
    samples, outputs = one_each(chosen), None
    if answers and not samples:
        samples, outputs = answers.of_images([s for s in dataset.samples if s not in marked])
        counts.update({"out of fold": len(samples), "used": -len(samples)})
    explanation = _explain(counts)
    if not samples:
        raise DataError(
            f"No image of {dataset.name} can fairly be scored. {' '.join(explanation)} Give "
            "labelled images that the bundle has not seen."
        )
    check_labels(dataset.name, samples, classes)
    foreign = one_each([[sample] for sample in marked])
    return Selection(dataset, samples, explanation, [] if seen else [_NO_RECORD], foreign, outputs)


def select_test(dataset: Dataset, test: list[Sample]) -> Selection:
    """What `select` finds in the data of a fit that had this test split."""
    *_, objects = group_shots(replace(dataset, train=[], validation=[], test=test))
    counts: Counter[Usage] = Counter()
    counts["own"], counts["repeat"] = len(objects), len(test) - len(objects)
    counts["used"] = len(dataset.samples) - len(test)
    return Selection(dataset, one_each(objects), _explain(counts))


def select_out_of_fold(dataset: Dataset, splits: Splits, outputs: Outputs) -> Selection:
    """For a fit that kept no test images back."""
    counts: Counter[Usage] = Counter()
    counts["out of fold"], counts["used"] = len(splits.held_out), len(splits.train)
    counts["repeat"] = len(splits.cross_fitted) - len(splits.held_out)
    return Selection(dataset, splits.held_out, _explain(counts), out_of_fold=outputs)


def _usage(shots: Shots, seen: SeenImages | None, in_last_part: bool) -> Usage:
    if seen:
        known = hashes(shots)
        if not (known.isdisjoint(seen.used) and known.isdisjoint(seen.recalibrated)):
            return "used"
        if not known.isdisjoint(seen.test):
            return "own"
    if all(sample.was_deferred for sample in shots):
        return "deferred"
    return "new" if in_last_part else "earlier part"


def one_each(objects: Sequence[Shots]) -> list[Sample]:
    """In the order of their hashes: random, and the same however the files are named."""

    def key(sample: Sample) -> tuple[bytes, str]:
        return sample.digest, sample.label

    return sorted((min(shots, key=key) for shots in objects), key=lambda s: s.digest[::-1])


def _explain(counts: Counter[Usage]) -> list[str]:
    return [
        sentence.format(counts[usage]) for usage, sentence in _SENTENCES.items() if counts[usage]
    ]


def check_labels(
    name: str, samples: Sequence[Sample], classes: Sequence[str], others_go: str = "under --ood"
) -> None:
    if loose := sum(sample.label == NO_LABEL for sample in samples):
        raise DataError(
            f"{loose:,} images of {name} have no label. --data needs class folders, a CSV, or a "
            f".npz with `y`; images of no class go {others_go}."
        )
    if unknown := sorted({sample.label for sample in samples} - set(classes)):
        raise DataError(
            f"The model has no class {unknown[:5]}; it has {list(classes[:20])}. Classes are "
            f"matched by name, and images of none of them go {others_go}."
        )


@dataclass(frozen=True)
class Traffic:
    name: str
    familiar: list[Sample]  # One for each object, in random order.
    labels: Integers
    foreign: list[Sample]

    @property
    def labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).all())


def load_traffic(
    options: DataOptions, classes: Sequence[str], seen: SeenImages | None, cache: Cache
) -> Traffic:
    dataset = read_dataset(options, cache, keep_loose=True)
    _refuse_deferred(dataset)
    train, validation, test = group_shots(dataset)
    objects = validation + test or train
    if train and objects is not train:
        say("Leaving out the train part, which the model has probably seen.")
    objects, fitted_on = _unseen(objects, seen)
    random = np.random.default_rng(options.seed)
    samples = [
        objects[i][random.integers(len(objects[i]))] for i in random.permutation(len(objects))
    ]
    if repeats := sum(map(len, objects)) - len(samples):
        say(f"Leaving out {repeats:,} copies or further shots: each object counts once.")

    foreign = [s for s in samples if s.label.lower() == FOREIGN and s.label not in classes]
    familiar = [s for s in samples if s.label.lower() != FOREIGN or s.label in classes]
    if len(familiar) < MIN_IMAGES:
        raise DataError(
            f"{dataset.name} has {len(familiar)} distinct images to calibrate on{fitted_on}. "
            f"It needs at least {MIN_IMAGES}, and several hundred for useful promises."
        )
    return Traffic(dataset.name, familiar, _labels(familiar, classes), foreign)


def _unseen(objects: list[Shots], seen: SeenImages | None) -> tuple[list[Shots], str]:
    """A model is too sure of its own images. Also gives a clause about those left out."""
    if seen is None:
        warn(
            f"the bundle has no {SEEN}. If it was fitted on any of these images, no promise holds."
        )
        return objects, ""
    new = [shots for shots in objects if seen.used.isdisjoint(hashes(shots))]
    if not (count := len(flatten(objects)) - len(flatten(new))):
        return objects, ""
    warn(f"leaving out {count:,} images that the bundle was fitted on.")
    return new, f", without the {count:,} that the bundle was fitted on"


def _refuse_deferred(dataset: Dataset) -> None:
    if deferred := [sample.source for sample in dataset.samples if sample.was_deferred]:
        raise DataError(
            f"{len(deferred):,} of these images were captured because they were deferred, such as "
            f"{deferred[0]}. They are the hard cases, so thresholds set on them would certify "
            "nothing about your traffic. Calibrate on the audit sample alone, and train on these."
        )


def _labels(samples: Sequence[Sample], classes: Sequence[str]) -> Integers:
    names = {sample.label for sample in samples}
    if names == {NO_LABEL}:
        return np.full(len(samples), UNLABELLED)
    if NO_LABEL in names:
        loose = sum(sample.label == NO_LABEL for sample in samples)
        raise DataError(
            f"{loose:,} of the {len(samples):,} images are in no class folder. Sort all of them or "
            "none: people leave out the hard ones, and no promise holds without those."
        )
    if unknown := sorted(names - set(classes)):
        raise DataError(
            f"The model has no class {unknown[:5]}; it has {list(classes[:20])}. Images of none of "
            f"them go in a folder named {FOREIGN}. For a calibration with no labels, give a folder "
            f"of images with no subfolder but {FOREIGN}."
        )
    return label_indices(samples, classes)
