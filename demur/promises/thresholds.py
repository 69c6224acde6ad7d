"""One threshold for one rate: binomial tests, fixed-sequence testing and conformal prediction."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv

from demur.promises.definitions import Events
from demur.promises.evidence import ThresholdGrid
from demur.promises.rates import DELTA
from demur.tensors import Floats

_PESSIMISM = 1.5  # A test is planned for so many times the errors that the grid expects.
_NEARLY_BEST = 1.25  # A rate out of reach starts where most is accepted at nearly the best bound.


class Threshold(NamedTuple):
    """When it is not certified, `value` is the plain empirical one."""

    value: float
    certified: bool = True
    images_needed: int | None = None  # None when no number of images would do.
    possible_rate: float | None = None  # What these images could certify instead.


def rarely_exceeded(scores: Floats, rate: float, n: int | None = None) -> Threshold:
    """The k-th largest score, for the largest k with BinomCDF(k-1; n, rate) ≤ δ.

    With `n`, only so many are a sample. The others count where they exceed, and nowhere else.
    """
    n = len(scores) if n is None else n
    descending = np.sort(scores)[::-1]
    if k := int(np.count_nonzero(_p_value(np.arange(n), n, rate) <= DELTA)):
        return Threshold(float(descending[k - 1]))
    empirical = float(descending[int(rate * n)]) if n else math.inf
    return Threshold(empirical, False, fewest_images(rate), statable(upper_bound(0, n)))


def fewest_images(rate: float) -> int:
    """To certify it, if none of them fails."""
    return math.ceil(math.log(DELTA) / math.log1p(-rate))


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


class ErrorTest:
    """Loosens along the grid while a binomial test passes, and stops at its first failure.

    The order and the start are fixed without these labels, so the tests need not share δ.
    """

    def __init__(self, confidence: Floats, errors: Events, grid: ThresholdGrid) -> None:
        """`errors` are those of the images that no other rule defers."""
        passes = (confidence >= grid.thresholds[:, None]) & errors.counts
        self._grid, self._n = grid, len(confidence)
        self._accepted, self._wrong = passes.sum(axis=1), (passes & errors.happened).sum(axis=1)
        planned = _PESSIMISM * self._accepted * (grid.wrong + 0.5) / (grid.accepted + 1)
        self._planned = np.minimum(self._accepted, planned)  # It reads no label.

    def at(self, rate: float) -> Threshold:
        if (passed := self._last_passed(rate)) is not None:
            return Threshold(float(self._grid.thresholds[passed]))
        accepted, wrong, n = self._accepted, self._wrong, self._n
        within = np.flatnonzero(wrong <= rate * accepted)
        empirical = self._grid.thresholds[within[-1] if len(within) else 0]
        needed = _images_to_limit_errors(accepted / n, wrong / n, self._grid, n, rate)
        possible = self.bound(rate)[0]
        while possible and self._last_passed(possible) is None:  # It passes when it is asked for.
            possible = statable(1.05 * possible)
        return Threshold(float(empirical), False, needed, possible)

    def bound(self, rate: float) -> tuple[float | None, Threshold]:
        """What the first test at `rate` supports. To promise that instead costs no confidence."""
        start = self._start(rate)
        bound = statable(upper_bound(self._wrong[start], self._accepted[start]))
        return bound, Threshold(float(self._grid.thresholds[start]))

    def within_reach(self, aim: float) -> float:
        """`aim`, or the least rate that the expected errors would pass."""
        if not self._grid.expected:
            return aim
        return statable(max(aim, min(map(upper_bound, self._planned, self._accepted)))) or aim

    def _last_passed(self, rate: float) -> int | None:
        start = self._start(rate)
        steps = np.cumprod(_p_value(self._wrong, self._accepted, rate)[start:] <= DELTA).sum()
        return start + int(steps) - 1 if steps else None

    def _start(self, rate: float) -> int:
        """By noisy counted errors it stays strict. By expected ones, it is likeliest to pass."""
        accepted, wrong = self._accepted, self._planned
        if not self._grid.expected:
            return _comfortable_start(self._grid, accepted / self._n, self._n, rate)
        # A z-score, up to scale.
        margin = (rate * accepted - wrong) / np.sqrt(accepted.clip(min=1))
        if margin.max() > 0 and accepted[margin.argmax()] >= fewest_images(rate):
            return int(margin.argmax())
        bounds = np.array([*map(upper_bound, wrong, accepted)])
        return int(np.flatnonzero(bounds <= _NEARLY_BEST * bounds.min())[-1])


def _comfortable_start(grid: ThresholdGrid, shares: Floats, n: int, rate: float) -> int:
    """The strictest point that validation expects to pass tenfold, or else its best point."""
    accepted = np.round(n * shares)
    wrong = np.minimum(accepted, np.ceil(accepted * (grid.wrong + 0.5) / (grid.accepted + 1)))
    expected = _p_value(wrong, accepted, rate)
    comfortable = np.flatnonzero(expected <= DELTA / 10)
    if not len(comfortable) and expected.min() > 0.5:  # No point is likely to pass.
        return int(np.argmin([*map(upper_bound, wrong, accepted)]))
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
