"""The statistics: a threshold that keeps a rate, from calibration scores."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv

from service.core.arrays import Floats, Mask
from service.core.calibration import Grid

DELTA = 0.05  # The chance that the calibration images were unlucky enough to break a promise.


class Threshold(NamedTuple):
    """When it is not certified, `value` is the plain empirical one."""

    value: float
    certified: bool = True
    images_needed: int | None = None  # None when no number of images would do.


def rarely_exceeded(scores: Floats, rate: float) -> Threshold:
    """The k-th largest score, for the largest k with BinomCDF(k-1; n, rate) ≤ δ."""
    n = len(scores)
    descending = np.sort(scores)[::-1]
    if k := int(np.count_nonzero(_p_value(np.arange(n), n, rate) <= DELTA)):
        return Threshold(float(descending[k - 1]))
    needed = math.ceil(math.log(DELTA) / math.log1p(-rate))
    return Threshold(float(descending[int(rate * n)]) if n else math.inf, False, needed)


def limit_errors(
    confidence: Floats, wrong: Mask, eligible: Mask, grid: Grid, rate: float
) -> Threshold:
    """Loosen along the grid while a binomial test passes, and stop at its first failure.

    The order and the start were fixed on other images, so the tests need not share δ. Images
    that are not `eligible` are deferred whatever their confidence.
    """
    n = len(confidence)
    passes = (confidence >= grid.thresholds[:, None]) & eligible
    accepted, errors = passes.sum(axis=1), (passes & wrong).sum(axis=1)
    start = _comfortable_start(grid, n, rate)
    holds = _p_value(errors, accepted, rate)[start:] <= DELTA
    if steps := int(np.cumprod(holds).sum()):
        return Threshold(float(grid.thresholds[start + steps - 1]))

    within = np.flatnonzero(errors <= rate * accepted)
    empirical = grid.thresholds[within[-1] if len(within) else 0]
    needed = _images_to_limit_errors(accepted / n, errors / n, grid, n, rate)
    return Threshold(float(empirical), False, needed)


def ensure_coverage(label_probabilities: Floats, coverage: float) -> Threshold:
    """Split conformal prediction: the ⌈(n+1)·coverage⌉-th largest true-class probability."""
    n = len(label_probabilities)
    rank = _ceil((n + 1) * coverage)
    if rank <= n:
        return Threshold(float(np.sort(label_probabilities)[n - rank]))
    # Sets of every class do cover, but only because they say nothing.
    return Threshold(0, False, _ceil(coverage / (1 - coverage)))


def upper_bound(failures: int, trials: int) -> float:
    """The Clopper–Pearson bound on a rate, at confidence 1−δ."""
    if failures == trials:
        return 1.0
    return float(betaincinv(failures + 1, trials - failures, 1 - DELTA))


def _comfortable_start(grid: Grid, n: int, rate: float) -> int:
    """The strictest point that validation expects to pass tenfold, or else its best point."""
    accepted = np.floor(n * grid.accepted / grid.accepted[-1])
    wrong = np.minimum(accepted, np.ceil(accepted * (grid.wrong + 0.5) / (grid.accepted + 1)))
    expected = _p_value(wrong, accepted, rate)
    comfortable = np.flatnonzero(expected <= DELTA / 10)
    return int(comfortable[0] if len(comfortable) else expected.argmin())


def _images_to_limit_errors(
    accepted: Floats, wrong: Floats, grid: Grid, n: int, rate: float
) -> int | None:
    """The first size at which these shares of accepted and wrong images pass the first test.

    If this grid never starts at a good point, the size at which another grid should.
    """
    anywhere = None
    for size in np.ceil(n * 1.1 ** np.arange(1, math.log(1e9 / n, 1.1))).astype(int).tolist():
        p = _p_value(np.round(size * wrong), np.round(size * accepted), rate)
        if p[_comfortable_start(grid, size, rate)] <= DELTA:
            return int(size)
        if anywhere is None and size >= 2 * n and p.min() <= DELTA / 10:
            anywhere = size
    return anywhere


def _p_value(failures: ArrayLike, trials: ArrayLike, rate: float) -> Floats:
    """BinomCDF(failures; trials, rate)."""
    counts: list[Any] = [np.asarray(count, dtype=np.int64) for count in (failures, trials)]
    return np.asarray(bdtr(counts[0], counts[1], rate))


def _ceil(value: float) -> int:
    """A ceiling that floating point cannot push past a whole number, as in 100 * 0.55."""
    return math.ceil(round(value, 9))
