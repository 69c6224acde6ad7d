"""Accuracy, NLL, Brier, ECE, AURC and AUROC, for many bootstrap resamples at once.

Probabilities are (N, K) and labels (N,). A function that takes `weights` (R, N) gives R values: one
for each resample, which counts every image that many times. scikit-learn would sort again for each
resample; the tests check these against it.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from demur.tensors import Floats, Integers, Mask

BINS = 15


Metric = Literal["accuracy", "nll", "brier", "ece", "mce", "aurc"]

DetectionMetric = Literal["auroc", "aupr", "fpr95"]


@dataclass(frozen=True)
class ImageMetrics:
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


def measure(per_image: ImageMetrics, weights: Floats) -> dict[Metric, Floats]:
    """ECE is the mean gap between confidence and accuracy over the bins, and MCE the largest."""
    total = weights.sum(axis=1)
    in_bin = np.eye(BINS)[per_image.bins]
    gaps = np.abs(weights @ (in_bin * (per_image.confidence - per_image.right)[:, None]))
    return {
        "accuracy": weights @ per_image.right / total,
        "nll": weights @ per_image.nll / total,
        "brier": weights @ per_image.brier / total,
        "ece": gaps.sum(axis=1) / total,
        "mce": (gaps / (weights @ in_bin).clip(min=1)).max(axis=1),
        "aurc": aurc(per_image.confidence, ~per_image.right, weights),
    }


def ece_floor(per_image: ImageMetrics) -> float:
    """About the ECE that chance alone gives these confidences if they are perfectly calibrated."""
    variances = np.bincount(per_image.bins, per_image.confidence * (1 - per_image.confidence))
    return float(np.sqrt(2 / np.pi * variances.clip(min=0)).sum() / len(per_image.right))


def accuracy(probabilities: Floats, labels: Integers) -> float:
    return _once("accuracy", probabilities, labels)


def nll(probabilities: Floats, labels: Integers) -> float:
    return _once("nll", probabilities, labels)


def brier(probabilities: Floats, labels: Integers) -> float:
    return _once("brier", probabilities, labels)


def ece(probabilities: Floats, labels: Integers) -> float:
    return _once("ece", probabilities, labels)


def _once(metric: Metric, probabilities: Floats, labels: Integers) -> float:
    return float(
        measure(ImageMetrics.of(probabilities, labels), np.ones((1, len(labels))))[metric][0]
    )


def aurc(confidence: Floats, wrong: Mask, weights: Floats) -> Floats:
    """The mean over images (N,) of the error among those at least as confident. Weights: (R, N)."""
    order = np.argsort(-confidence)
    weights, doubt = weights.take(order, axis=1), -confidence[order]
    reach = doubt.searchsorted(doubt, side="right")
    accepted = _running(weights).take(reach, axis=1)
    errors = _running(weights * wrong[order]).take(reach, axis=1)
    return _mean(errors / accepted.clip(min=1), weights)


class Ranking:
    """Scores of N familiar and P foreign images, sorted once. Foreign is positive, and higher."""

    def __init__(self, familiar: Floats, foreign: Floats) -> None:
        self._familiar_order, self._foreign_order = np.argsort(-familiar), np.argsort(-foreign)
        others, thresholds = -familiar[self._familiar_order], -foreign[self._foreign_order]
        # Each foreign image's score serves in turn as the threshold.
        self._familiar_above = others.searchsorted(thresholds, side="left")
        self._familiar_reached = others.searchsorted(thresholds, side="right")
        self._foreign_reached = thresholds.searchsorted(thresholds, side="right")

    def measure(self, familiar: Floats, foreign: Floats) -> dict[DetectionMetric, Floats]:
        """For weights (R, N) and (R, P).

        AUPR is the average precision, and FPR95 the share of familiar images that are flagged
        once 95% of the foreign ones are.
        """
        weights = foreign.take(self._foreign_order, axis=1)
        passed = _running(familiar.take(self._familiar_order, axis=1))
        untied = passed.take(self._familiar_above, axis=1)
        false = passed.take(self._familiar_reached, axis=1)
        true = _running(weights).take(self._foreign_reached, axis=1)
        enough = (true >= 0.95 * true[:, -1:]).argmax(axis=1)
        return {
            "auroc": 1 - _mean(false + untied, weights) / (2 * passed[:, -1]),
            "aupr": _mean(true / (true + false).clip(min=1), weights),
            "fpr95": false[np.arange(len(false)), enough] / passed[:, -1],
        }


def matched_threshold(scores: Floats, exceeding: int) -> float:
    """The threshold that so many of the scores exceed, or fewer where they tie."""
    return float(np.sort(scores)[-1 - exceeding]) if exceeding < len(scores) else -np.inf


def _running(weights: Floats) -> Floats:
    """(R, N) → (R, N+1): the sum of the first 0, 1, … N columns."""
    return np.cumulative_sum(weights, axis=1, include_initial=True)


def _mean(values: Floats, weights: Floats) -> Floats:
    return np.asarray(np.vecdot(values, weights) / weights.sum(axis=1))
