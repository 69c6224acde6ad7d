"""What is decided of an image; and for each promise, which images it is about and which fail it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from demur.promises.evidence import FOREIGN, GOOD, SKIPPED, Rows, is_defect, is_familiar
from demur.promises.rates import Promise, Promises
from demur.tensors import Floats, Integers, Mask

Reason = Literal["ood", "low_confidence", "possible_miss", "possible_escape", "class_needs_review"]


def population(
    promise: str, label: Integers, index: int | None = None, inspects: bool = False
) -> Mask:
    """The images that a promise is about, by their labels. `index` is its class, if it has one."""
    about: dict[str, Mask] = {
        "max_defer": np.ones(len(label), bool),
        "max_error": (label >= 0) | (label == FOREIGN),
        "ood_rate": is_familiar(label, inspects),
        "max_escape": ((label >= 0) | (is_defect(label) & inspects)) & (label != index),
    }
    return about.get(promise, label >= 0 if index is None else label == index)


class Events(NamedTuple):
    """For each of n images: whether it happened, and whether the image counts at all."""

    happened: Mask
    counts: Mask

    @property
    def counted(self) -> Mask:
        return self.happened[self.counts]


@dataclass(frozen=True)
class Outcomes:
    """What was decided of each of n images."""

    label: Integers
    predicted: Integers
    ood: Mask
    deferred: Mask
    covered: Mask
    inspects: bool = False

    def __getitem__(self, kept: Mask) -> "Outcomes":
        return replace(self, **{k: v[kept] for k, v in vars(self).items() if k != "inspects"})

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.predicted != self.label)

    @property
    def good_deferred(self) -> Events:
        """In inspection: the good parts that go to a person, for any reason."""
        return Events(self.deferred, self.label == GOOD)

    @property
    def escaped(self) -> Events:
        """In inspection: the defects that pass."""
        return self.failures("max_escape", GOOD)

    def failures(self, promise: str, index: int | None = None, at_worst: bool = False) -> Events:
        """An accepted answer for a foreign image is wrong, and an escape into that class.

        A skipped image has no known label. `at_worst`, it counts wherever it may have failed.
        """
        label, accepted = self.label, ~self.deferred
        passed = accepted & (self.predicted == index)
        about = population(promise, label, index, self.inspects)
        failed, counts = {
            "ood_rate": (self.ood, about),
            "max_defer": (self.deferred, about),
            "max_error": (accepted & self.wrong, about & accepted),
            "max_miss": (accepted & ~passed, about),
            "max_escape": (passed, about | (passed & (label == FOREIGN))),
            "coverage": (~self.covered, about),
            "class_coverage": (~self.covered, about),
        }[promise]
        return Events(failed, counts | ((label == SKIPPED) & failed & at_worst))


@dataclass(frozen=True)
class DecisionRule:
    """Which images go to a person, and why. A threshold that is left out defers nothing."""

    max_ood_score: float = math.inf
    min_confidence: float = 0
    miss_probabilities: Mapping[int, float] = field(default_factory=dict)  # By the class's index.
    escape_thresholds: Mapping[int, float] = field(default_factory=dict)
    accepted_classes: Sequence[int] = ()
    set_probabilities: Floats | float = 0  # For each class, the least that puts it in the set.
    inspects: bool = False

    @classmethod
    def of(cls, promises: Promises, classes: Sequence[str]) -> Self:
        pooled = promises.coverage.threshold if promises.coverage else 1
        own = by_index(promises.class_coverage, classes)
        return cls(
            promises.ood_rate.threshold,
            promises.max_error.threshold if promises.max_error else 0,
            by_index(promises.max_miss, classes),
            by_index(promises.max_escape, classes),
            [classes.index(name) for name in promises.accept_only],
            np.minimum([own.get(index, pooled) for index in range(len(classes))], pooled),
            inspects=promises.good is not None,
        )

    def reasons(self, probabilities: Floats, ood_score: Floats) -> dict[Reason, Mask]:
        """(N, K) and (N,) → for each reason, (N,): the images that it applies to."""
        predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
        missed, escaped, barred = np.zeros((3, len(probabilities)), bool)
        for index, least in self.miss_probabilities.items():
            missed |= (predicted != index) & (probabilities[:, index] >= np.float64(least))
        for index, limit in self.escape_thresholds.items():
            bar = np.float64(limit)
            escaped |= (predicted == index) & (
                ood_score >= bar if self.inspects else confidence <= bar
            )
        if self.accepted_classes:
            barred = ~np.isin(predicted, self.accepted_classes)
        return {
            "ood": (ood_score > np.float64(self.max_ood_score))
            | (self.inspects & (predicted != GOOD)),
            "low_confidence": confidence < np.float64(self.min_confidence),
            "possible_miss": missed,
            "possible_escape": escaped,
            "class_needs_review": barred,
        }

    def prediction_sets(self, probabilities: Floats) -> Mask:
        """(N, K) → the same. The top class is always in."""
        top = probabilities.max(axis=1, keepdims=True)
        return np.asarray(probabilities >= np.minimum(self.set_probabilities, top))

    def flags(self, rows: Rows) -> tuple[Mask, Mask]:
        """The scored images that are out of distribution, and those deferred for any reason."""
        reasons = self.reasons(rows.probabilities, rows.ood_score)
        return reasons["ood"], np.logical_or.reduce(list(reasons.values()))

    def outcomes(self, rows: Rows) -> Outcomes:
        sets = self.prediction_sets(rows.probabilities)
        covered = sets[np.arange(len(rows)), rows.label.clip(min=0)] & (rows.label >= 0)
        return Outcomes(rows.label, rows.predicted, *self.flags(rows), covered, self.inspects)


def by_index(promises: Mapping[str, Promise], classes: Sequence[str]) -> dict[int, float]:
    return {classes.index(name): promise.threshold for name, promise in promises.items()}
