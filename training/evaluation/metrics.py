"""Measures of probabilities (N, K) against labels (N,)."""

import numpy as np

from service.core.arrays import Floats, Integers

BINS = 15
NEAR_CHANCE = 0.15  # Of the way from chance to perfection.


def accuracy(probabilities: Floats, labels: Integers) -> float:
    return float(np.mean(probabilities.argmax(axis=1) == labels))


def balanced_accuracy(probabilities: Floats, labels: Integers) -> float:
    """The mean over the classes present, so that a common one cannot hide a failure."""
    right = probabilities.argmax(axis=1) == labels
    return float(np.mean([right[labels == label].mean() for label in np.unique(labels)]))


def is_near_chance(accuracy: float, chance: float) -> bool:
    return accuracy < chance + NEAR_CHANCE * (1 - chance)


def nll(probabilities: Floats, labels: Integers) -> float:
    """In nats. A probability that underflowed to zero counts as the smallest float32."""
    of_label = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return float(-np.log(of_label.clip(min=np.finfo(np.float32).tiny)).mean())


def brier(probabilities: Floats, labels: Integers) -> float:
    """Divided by K, as in the thesis."""
    return float(np.mean((probabilities - np.eye(probabilities.shape[1])[labels]) ** 2))


def ece(probabilities: Floats, labels: Integers) -> float:
    """The mean gap between confidence and accuracy, over equal-width bins of confidence."""
    confidence = probabilities.max(axis=1).astype(np.float64)
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    gaps = np.bincount(bins, weights=confidence - (probabilities.argmax(axis=1) == labels))
    return float(np.abs(gaps).sum() / len(labels))
