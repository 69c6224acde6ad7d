"""The evidence: scored images that know where and when they came from, and what has seen them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from demur.tensors import Floats, Integers, Mask, Outputs, Pixels

# In place of a class's index: nobody has looked; it is of no class; nobody could tell.
UNLABELLED, FOREIGN, SKIPPED = -1, -2, -3
NO_LABEL, FOREIGN_LABEL, SKIPPED_LABEL = "", "foreign", "\nskipped"  # No class has a line break.

GOOD = 0  # In inspection, the index of the good class. Every other label is a defect's.
DEFECT_LABEL = "defect"  # The class of a defect whose kind nobody has named.


class Origin(IntEnum):
    """Where an image came from. Of several shots of one object, the lowest counts for all."""

    TRAIN = 0  # The data's training part.
    PERHAPS_SEEN = 1  # Undivided data, on which the backbone may have been trained.
    AUDIT = 2  # A random draw from the traffic.
    HELD_OUT = 3  # New to the backbone.
    DEFERRED = 4  # Captured, or labelled more eagerly than the rest, for being hard.


class Seen(IntEnum):
    """What a bundle has made of an image."""

    NEVER = 0
    BY_THRESHOLDS = 1
    BY_MODEL = 2


def label_indices(names: Iterable[str], classes: Sequence[str]) -> Integers:
    """An image of a class that the model lacks is foreign to it."""
    index = {NO_LABEL: UNLABELLED, SKIPPED_LABEL: SKIPPED} | {c: i for i, c in enumerate(classes)}
    return np.array([index.get(name, FOREIGN) for name in names], np.int64)


def is_familiar(label: Integers, inspects: bool = False) -> Mask:
    """It should not be flagged. An image with no label is taken to be of some class, or good."""
    return np.isin(label, (GOOD, UNLABELLED)) if inspects else label >= UNLABELLED


def is_defect(label: Integers) -> Mask:
    """In inspection. A kind that the model does not know is foreign to it."""
    return np.asarray((label > GOOD) | (label == FOREIGN))


@dataclass(frozen=True)
class History:
    """What is known of n images before any is scored. Every array is (n,)."""

    label: Integers
    origin: Integers
    time: Floats  # In Unix seconds: when it was captured or given to a renewal; else 0.
    seen: Integers

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, which: slice | Mask | Integers) -> Self:
        return type(self)(**{name: values[which] for name, values in vars(self).items()})

    def __add__(self, other: Self) -> Self:
        return type(self)(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )


def history(
    labels: Integers, origin: ArrayLike = Origin.HELD_OUT, time: ArrayLike = 0, seen: ArrayLike = 0
) -> History:
    n = len(labels)
    return History(labels, np.full(n, origin, int), np.full(n, time, float), np.full(n, seen, int))


@dataclass(frozen=True)
class Rows(History):
    """How one model scored them. `probabilities` is (n, K)."""

    predicted: Integers
    confidence: Floats
    total: Floats
    mean_entropy: Floats
    mean_kl: Floats
    ood_score: Floats
    label_probability: Floats  # NaN for an image with no class.
    probabilities: Floats

    @classmethod
    def of(cls, outputs: Outputs, known: History | Integers) -> Self:
        """Bare labels are those of held-out images."""
        scores = (outputs.total, outputs.mean_entropy, outputs.mean_kl, outputs.ood_score)
        known = known if isinstance(known, History) else history(known)
        return cls._of(known, outputs.probabilities, scores)

    @classmethod
    def of_answers(cls, answers: Sequence[Mapping[str, Any]], known: History, classes: int) -> Self:
        """Of captures, which keep five probabilities, or none of one class. The others are 0."""
        probabilities, scores = np.zeros((len(answers), classes)), np.zeros((4, len(answers)))
        for row, answer in enumerate(answers):
            scores[3, row] = answer["ood_score"]
            for entry in answer["probabilities"] or [{"index": GOOD, "probability": 1}]:
                probabilities[row, entry["index"]] = entry["probability"]
            if parts := answer["uncertainty"]:
                scores[:3, row] = parts["total"], parts["mean_entropy"], parts["mean_kl"]
        return cls._of(known, probabilities, list(scores))

    @classmethod
    def _of(cls, known: History, probabilities: Floats, scores: Sequence[Floats]) -> Self:
        total, mean_entropy, mean_kl, ood_score = scores
        of_label = probabilities[np.arange(len(known)), known.label.clip(min=0)]
        return cls(
            *(known.label, known.origin, known.time, known.seen),
            *(probabilities.argmax(axis=1), probabilities.max(axis=1)),
            *(total, mean_entropy, mean_kl, ood_score),
            label_probability=np.where(known.label < 0, np.nan, of_label),
            probabilities=probabilities,
        )

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.predicted != self.label)


@dataclass(frozen=True)
class ThresholdGrid:
    """Candidate confidence thresholds, strict to loose, with the images and errors to plan for."""

    thresholds: Floats
    accepted: Integers
    wrong: Floats
    default_error: float  # The error rate to aim for when none is asked for or held.
    rows_used: int = 0  # So many leading calibration rows were counted here, and cannot test it.
    expected: bool = False  # The errors follow from the confidences, and were not counted.

    @classmethod
    def of(cls, validation: Rows) -> Self:
        """Images of no class are left out where the `ood` flag will defer them anyway."""
        usual = np.quantile(validation.ood_score[is_familiar(validation.label)], 0.95)
        rows = validation[(validation.label >= 0) | (validation.ood_score <= usual)]
        return cls._over(rows.confidence, rows.wrong)

    @classmethod
    def expected_of(cls, calibration: Rows) -> Self:
        """From confidences alone, so that every label is left to test it."""
        return replace(cls._over(calibration.confidence, 1 - calibration.confidence), expected=True)

    @classmethod
    def from_part_of(cls, calibration: Rows) -> Self:
        """With no other validation images, the first fifth of the calibration rows serves."""
        used = max(round(len(calibration) / 5), 1 + int(np.argmax(calibration.label >= 0)))
        default_error = cls.of(calibration).default_error
        return replace(cls.of(calibration[:used]), default_error=default_error, rows_used=used)

    @classmethod
    def _over(cls, confidence: Floats, errors: Mask | Floats) -> Self:
        """Steps of 1% of the images, then of 0.25% where most errors lie; the last accepts all."""
        rejected = np.concatenate([np.arange(0.99, 0.105, -0.01), np.arange(0.1, 0.001, -0.0025)])
        candidates = np.quantile(confidence, rejected, method="lower")
        thresholds = np.unique(np.append(candidates, confidence.min()))[::-1]
        passes = confidence >= thresholds[:, None]
        wrong = (passes * errors).sum(axis=1)
        error = max(float(wrong[-1]), 1) / len(confidence)  # Never 0, which nothing could certify.
        return cls(thresholds, passes.sum(axis=1), wrong, default_error=error / 2)


@dataclass(frozen=True)
class Probes:
    """Synthetic inputs with the outputs they gave where the thresholds were set."""

    pixels: Pixels
    probabilities: Floats
    ood_score: Floats


@dataclass(frozen=True)
class Calibration:
    """The rows from which every threshold is derived."""

    rows: Rows
    grid: ThresholdGrid
    earlier: Rows | None = None  # The last labelled rows, when `rows` have no labels.

    @property
    def labelled(self) -> Rows:
        return self.rows if self.earlier is None else self.earlier

    def images_of(self, index: int | None) -> int:
        """How many are labelled with this class, or with any."""
        labels = self.labelled.label
        return int(np.sum(labels >= 0 if index is None else labels == index))
