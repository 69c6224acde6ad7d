"""One threshold for one rate: binomial tests, fixed-sequence testing and conformal prediction."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv

from demur.promises.evidence import ThresholdGrid
from demur.promises.rates import DELTA
from demur.tensors import Floats, Integers, Mask

_PESSIMISM = 1.5  # A test is planned for so many times the errors that the grid expects.


class Threshold(NamedTuple):
    """When it is not certified, `value` is the plain empirical one."""

    value: float
    certified: bool = True
    images_needed: int | None = None  # None when no number of images would do.
    possible_rate: float | None = None  # What these images could certify instead.


def rarely_exceeded(scores: Floats, rate: float) -> Threshold:
    """The k-th largest score, for the largest k with BinomCDF(k-1; n, rate) ≤ δ."""
    n = len(scores)
    descending = np.sort(scores)[::-1]
    if k := int(np.count_nonzero(_p_value(np.arange(n), n, rate) <= DELTA)):
        return Threshold(float(descending[k - 1]))
    needed = math.ceil(math.log(DELTA) / math.log1p(-rate))
    empirical = float(descending[int(rate * n)]) if n else math.inf
    return Threshold(empirical, False, needed, statable(upper_bound(0, n)))


def ensure_coverage(label_probabilities: Floats, coverage: float) -> Threshold:
    """Split conformal prediction: the ⌈(n+1)·coverage⌉-th largest true-class probability."""
    n = len(label_probabilities)
    rank = _ceil((n + 1) * coverage)
    if rank <= n:
        return Threshold(float(np.sort(label_probabilities)[n - rank]))
    # Sets of every class do cover, but only because they say nothing.
    possible = math.floor(100 * n / (n + 1)) / 100
    return Threshold(0, False, _ceil(coverage / (1 - coverage)), possible)


def upper_bound(failures: float, trials: float, delta: float = DELTA) -> float:
    """The Clopper–Pearson bound on a rate, at confidence 1−δ."""
    if failures == trials:
        return 1.0
    return float(betaincinv(failures + 1, trials - failures, 1 - delta))


def limit_errors(
    confidence: Floats, wrong: Mask, eligible: Mask, grid: ThresholdGrid, rate: float
) -> Threshold:
    """Loosen along the grid while a binomial test passes, and stop at its first failure.

    The order and the start were fixed without these labels, so the tests need not share δ. Images
    that are not `eligible` are deferred whatever their confidence.
    """
    start, steps = _passed_steps(confidence, wrong, eligible, grid, rate)
    if steps:
        return Threshold(float(grid.thresholds[start + steps - 1]))

    n = len(confidence)
    accepted, errors = (
        _accepted(confidence, eligible, grid),
        _accepted(confidence, eligible & wrong, grid),
    )
    within = np.flatnonzero(errors <= rate * accepted)
    empirical = grid.thresholds[within[-1] if len(within) else 0]
    needed = _images_to_limit_errors(accepted / n, errors / n, grid, n, rate)
    possible = statable(upper_bound(errors[start], accepted[start]))
    return Threshold(float(empirical), False, needed, possible)


def limit_errors_near(
    confidence: Floats, wrong: Mask, eligible: Mask, grid: ThresholdGrid, aim: float
) -> tuple[float, Threshold]:
    """At `aim`, or at the least rate that expected errors would pass. Also gives the rate.

    If that fails its first test, the rate becomes the bound that this same test supports.
    """
    rate = aim
    if grid.is_expected:
        rate = (
            statable(max(aim, min(map(upper_bound, *_planned(confidence, eligible, grid))))) or aim
        )
    found = limit_errors(confidence, wrong, eligible, grid, rate)
    if not found.possible_rate:
        return rate, found
    start = _start(confidence, eligible, grid, rate)
    return found.possible_rate, Threshold(float(grid.thresholds[start]))


def next_passing_rate(
    confidence: Floats, wrong: Mask, eligible: Mask, grid: ThresholdGrid, refused: float
) -> float | None:
    """A looser rate that `limit_errors` would certify, if it were asked for."""
    rate: float | None = refused
    while rate and not _passed_steps(confidence, wrong, eligible, grid, rate)[1]:
        rate = statable(1.05 * rate)
    return rate


def _passed_steps(
    confidence: Floats, wrong: Mask, eligible: Mask, grid: ThresholdGrid, rate: float
) -> tuple[int, int]:
    """Where the tests start, and how many of them pass in a row."""
    accepted, errors = (_accepted(confidence, each, grid) for each in (eligible, eligible & wrong))
    start = _start(confidence, eligible, grid, rate)
    return start, int(np.cumprod(_p_value(errors, accepted, rate)[start:] <= DELTA).sum())


def _accepted(confidence: Floats, among: Mask, grid: ThresholdGrid) -> Integers:
    """How many at each of the grid's thresholds."""
    return np.asarray(((confidence >= grid.thresholds[:, None]) & among).sum(axis=1))


def _planned(confidence: Floats, eligible: Mask, grid: ThresholdGrid) -> tuple[Floats, Integers]:
    """At each threshold: the errors to be ready for, and the images accepted. It reads no label."""
    accepted = _accepted(confidence, eligible, grid)
    wrong = _PESSIMISM * accepted * (grid.wrong + 0.5) / (grid.accepted + 1)
    return np.minimum(accepted, wrong), accepted


def _start(confidence: Floats, eligible: Mask, grid: ThresholdGrid, rate: float) -> int:
    """Counted errors are noisy, so it stays strict. By expected ones, it is likeliest to pass."""
    if not grid.is_expected:
        shares = _accepted(confidence, eligible, grid) / len(confidence)
        return _comfortable_start(grid, shares, len(confidence), rate)
    wrong, accepted = _planned(confidence, eligible, grid)
    margin = (rate * accepted - wrong) / np.sqrt(accepted.clip(min=1))  # As a z-score, up to scale.
    if margin.max() > 0:
        return int(margin.argmax())
    return int(np.argmin([*map(upper_bound, wrong, accepted)]))


def _comfortable_start(grid: ThresholdGrid, shares: Floats, n: int, rate: float) -> int:
    """The strictest point that validation expects to pass tenfold, or else its best point."""
    accepted = np.round(n * shares)
    if grid.version == 1:
        accepted = np.floor(n * grid.accepted / grid.accepted[-1])
    wrong = np.minimum(accepted, np.ceil(accepted * (grid.wrong + 0.5) / (grid.accepted + 1)))
    expected = _p_value(wrong, accepted, rate)
    comfortable = np.flatnonzero(expected <= DELTA / 10)
    return int(comfortable[0] if len(comfortable) else expected.argmin())


def _images_to_limit_errors(
    accepted: Floats, wrong: Floats, grid: ThresholdGrid, n: int, rate: float
) -> int | None:
    """The first size at which these shares of accepted and wrong images pass the first test.

    If this grid never starts at a good point, the size at which another grid should.
    """
    anywhere = None
    for size in np.ceil(n * 1.1 ** np.arange(1, math.log(1e9 / n, 1.1))).astype(int).tolist():
        p = _p_value(np.round(size * wrong), np.round(size * accepted), rate)
        if p[_comfortable_start(grid, accepted, size, rate)] <= DELTA:
            return int(size)
        if anywhere is None and size >= 2 * n and p.min() <= DELTA / 10:
            anywhere = size
    return anywhere


def _p_value(failures: ArrayLike, trials: ArrayLike, rate: float) -> Floats:
    """BinomCDF(failures; trials, rate)."""
    counts: list[Any] = [np.asarray(count, dtype=np.int64) for count in (failures, trials)]
    return np.asarray(bdtr(counts[0], counts[1], rate))


def statable(rate: float) -> float | None:
    """Rounded up to two digits. None if it then promises nothing."""
    scale = 10 ** (1 - math.floor(math.log10(rate)))
    rounded: float = _ceil(rate * scale) / scale
    return rounded if rounded < 1 else None


def _ceil(value: float) -> int:
    """A ceiling that floating point cannot push past a whole number, as in 100 * 0.55."""
    return math.ceil(round(value, 9))
