"""How far traffic is from the calibration images, and how far chance alone would take it."""

import numpy as np
from numpy.typing import ArrayLike

from service.core.arrays import Floats

EDGES = np.arange(1, 20) / 20  # Of the percentile histograms.
NOISE_SCALE = 1.63  # Kolmogorov's critical value at 1%.


def cumulative_counts(percentiles: Floats) -> Floats:
    """(N, ...) → (..., edges): how many percentiles are at or below each edge."""
    return np.asarray((percentiles[..., None] <= EDGES).sum(axis=0), np.float64)


def distance(shares: Floats) -> Floats:
    """(..., edges) → (...): the largest gap between cumulative shares and the diagonal."""
    return np.asarray(np.abs(shares - EDGES).max(axis=-1))


def noise_floor(variance: ArrayLike, answers: ArrayLike) -> Floats:
    """The distance that chance seldom passes. `variance` is 1 / the calibration images."""
    return np.asarray(NOISE_SCALE * np.sqrt(np.add(variance, np.divide(1, answers))))


def rate_limit(expected: ArrayLike, margin: ArrayLike) -> Floats:
    """The share that lies `margin` above `expected` on the scale arcsin √share.

    On that scale every share is as noisy as a distance is, so one noise floor serves both.
    """
    angle = np.arcsin(np.sqrt(expected)) + margin
    return np.asarray(np.sin(np.minimum(angle, np.pi / 2)) ** 2)
