"""Measures of probabilities (N, K) against labels (N,).

Those that take `weights` (R, N) give R values: one for each resample, which counts every image
that many times.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from service.core.arrays import Floats, Integers, Mask
from training.evaluation.ranking import aurc

BINS = 15
NEAR_CHANCE = 0.15  # Of the way from chance to perfection.

Metric = Literal["accuracy", "nll", "brier", "ece", "mce", "aurc"]


@dataclass(frozen=True)
class Grades:
    """All that the metrics need of N images' probabilities. Each is (N,)."""

    confidence: Floats
    right: Mask
    nll: Floats  # In nats. A probability that underflowed counts as the smallest float32.
    brier: Floats  # Divided by K, as in the thesis.

    @classmethod
    def of(cls, probabilities: Floats, labels: Integers) -> Self:
        rows = np.arange(len(labels))
        errors = probabilities.astype(np.float64)
        confidence, of_label = errors.max(axis=1), errors[rows, labels]
        errors[rows, labels] -= 1
        return cls(
            confidence=confidence,
            right=probabilities.argmax(axis=1) == labels,
            nll=-np.log(of_label.clip(min=np.finfo(np.float32).tiny)),
            brier=np.mean(errors**2, axis=1),
        )

    @property
    def bins(self) -> Integers:
        """Equal-width bins of confidence."""
        return np.minimum(self.confidence * BINS, BINS - 1).astype(int)


def measure(grades: Grades, weights: Floats) -> dict[Metric, Floats]:
    """ECE is the mean gap between confidence and accuracy over the bins, and MCE the largest."""
    total = weights.sum(axis=1)
    in_bin = np.eye(BINS)[grades.bins]
    gaps = np.abs(weights @ (in_bin * (grades.confidence - grades.right)[:, None]))
    return {
        "accuracy": weights @ grades.right / total,
        "nll": weights @ grades.nll / total,
        "brier": weights @ grades.brier / total,
        "ece": gaps.sum(axis=1) / total,
        "mce": (gaps / (weights @ in_bin).clip(min=1)).max(axis=1),
        "aurc": aurc(grades.confidence, ~grades.right, weights),
    }


def ece_floor(grades: Grades) -> float:
    """About the ECE that chance alone gives these confidences if they are perfectly calibrated."""
    variances = np.bincount(grades.bins, grades.confidence * (1 - grades.confidence))
    return float(np.sqrt(2 / np.pi * variances.clip(min=0)).sum() / len(grades.right))


def accuracy(probabilities: Floats, labels: Integers) -> float:
    return _once("accuracy", probabilities, labels)


def nll(probabilities: Floats, labels: Integers) -> float:
    return _once("nll", probabilities, labels)


def brier(probabilities: Floats, labels: Integers) -> float:
    return _once("brier", probabilities, labels)


def ece(probabilities: Floats, labels: Integers) -> float:
    return _once("ece", probabilities, labels)


def balanced_accuracy(probabilities: Floats, labels: Integers) -> float:
    return mean_over_classes(probabilities.argmax(axis=1) == labels, labels)


def mean_over_classes(right: Mask, labels: Integers) -> float:
    """Over the classes present, so that a common one cannot hide a failure."""
    return float(np.mean([right[labels == label].mean() for label in np.unique(labels)]))


def is_near_chance(accuracy: float, chance: float) -> bool:
    return accuracy < chance + NEAR_CHANCE * (1 - chance)


def _once(metric: Metric, probabilities: Floats, labels: Integers) -> float:
    return float(measure(Grades.of(probabilities, labels), np.ones((1, len(labels))))[metric][0])
