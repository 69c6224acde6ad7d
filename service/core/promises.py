"""Thresholds with a stated error rate, derived from the calibration images."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import bdtr

from service.core.arrays import Floats, Mask
from service.core.calibration import Calibration, Grid, Rows
from service.core.errors import PromiseError
from service.core.flags import flag
from service.core.rates import DEFAULT_COVERAGE, DEFAULT_OOD_RATE, Rates

DELTA = 0.05  # The chance that the calibration images were unlucky enough to break a promise.
SCOPE = (
    f"ood_rate and max_error hold with {1 - DELTA:.0%} confidence, and coverage on average, "
    "for traffic like the calibration images and for no other."
)


class Promise(BaseModel):
    model_config = ConfigDict(frozen=True)

    rate: float
    threshold: float
    certified: bool = Field(
        description="When false, the threshold is the plain empirical one and promises nothing."
    )
    images_needed: int | None = Field(
        None,
        description="About how many calibration images would certify the rate. Null when it is "
        "certified, or when the model does not reach the rate at any threshold.",
    )


class Promises(BaseModel):
    model_config = ConfigDict(frozen=True)

    ood_rate: Promise = Field(description="`ood` is `ood_score` > threshold.")
    max_error: Promise = Field(description="`low_confidence` is `confidence` < threshold.")
    coverage: Promise = Field(
        description="`prediction_set` has the top class and each with probability ≥ threshold."
    )


def derive_promises(calibration: Calibration, asked: Rates) -> Promises:
    """Defaults may come back uncertified; a rate that was asked for is certified or refused."""
    rows, grid = calibration.rows, calibration.grid
    ood = limit_false_flags(rows.ood_score, asked.ood_rate or DEFAULT_OOD_RATE)
    familiar = rows.ood_score <= ood.threshold
    promises = Promises(
        ood_rate=ood,
        max_error=limit_errors(rows, familiar, grid, asked.max_error or grid.validation_error / 2),
        coverage=ensure_coverage(rows.label_probability, asked.coverage or DEFAULT_COVERAGE),
    )
    refusals = [
        f"{flag(name)} {promise.rate:g} cannot be certified: {shortfall(promise, len(rows))}"
        for name, promise in promises
        if getattr(asked, name) is not None and not promise.certified
    ]
    if refusals:
        raise PromiseError(f"{'; '.join(refusals)}. Ask for a looser rate, or add images.")
    return promises


def shortfall(promise: Promise, images: int) -> str:
    if promise.images_needed is None:
        return f"no threshold reaches it on the {images:,} calibration images"
    return f"it needs about {promise.images_needed:,} calibration images, and there are {images:,}"


def limit_false_flags(scores: Floats, rate: float) -> Promise:
    """The k-th largest score, for the largest k with BinomCDF(k-1; n, rate) ≤ δ."""
    n = len(scores)
    descending = np.sort(scores)[::-1]
    k = int(np.count_nonzero(_p_value(np.arange(n), n, rate) <= DELTA))
    if k > 0:
        return Promise(rate=rate, threshold=descending[k - 1], certified=True)
    needed = math.ceil(math.log(DELTA) / math.log1p(-rate))
    empirical = descending[int(rate * n)]
    return Promise(rate=rate, threshold=empirical, certified=False, images_needed=needed)


def limit_errors(rows: Rows, familiar: Mask, grid: Grid, rate: float) -> Promise:
    """Loosen along the grid while a binomial test passes, and stop at its first failure.

    The order and the start are fixed on validation, so the tests need not share δ.
    """
    passes = (rows.confidence >= grid.thresholds[:, None]) & familiar
    accepted, wrong = passes.sum(axis=1), (passes & rows.wrong).sum(axis=1)
    start = _comfortable_start(grid, len(rows), rate)
    holds = _p_value(wrong, accepted, rate)[start:] <= DELTA
    if steps := int(np.cumprod(holds).sum()):
        return Promise(rate=rate, threshold=grid.thresholds[start + steps - 1], certified=True)

    within = np.flatnonzero(wrong <= rate * accepted)
    empirical = grid.thresholds[within[-1] if len(within) else 0]
    needed = _images_to_limit_errors(accepted / len(rows), wrong / len(rows), len(rows), rate)
    return Promise(rate=rate, threshold=empirical, certified=False, images_needed=needed)


def ensure_coverage(label_probabilities: Floats, coverage: float) -> Promise:
    """Split conformal prediction: the ⌈(n+1)·coverage⌉-th largest true-class probability."""
    n = len(label_probabilities)
    descending = np.sort(label_probabilities)[::-1]
    rank = _ceil((n + 1) * coverage)
    if rank <= n:
        return Promise(rate=coverage, threshold=descending[rank - 1], certified=True)
    # Sets of every class do cover, but only because they say nothing.
    needed = _ceil(coverage / (1 - coverage))
    return Promise(rate=coverage, threshold=0, certified=False, images_needed=needed)


def _comfortable_start(grid: Grid, n: int, rate: float) -> int:
    """The strictest point that validation expects to pass tenfold, or else its best point."""
    accepted = np.floor(n * grid.accepted / grid.accepted[-1])
    wrong = np.minimum(accepted, np.ceil(accepted * (grid.wrong + 0.5) / (grid.accepted + 1)))
    expected = _p_value(wrong, accepted, rate)
    comfortable = np.flatnonzero(expected <= DELTA / 10)
    return int(comfortable[0] if len(comfortable) else expected.argmin())


def _images_to_limit_errors(accepted: Floats, wrong: Floats, n: int, rate: float) -> int | None:
    """The first size past n at which these shares of accepted and wrong images would pass."""
    sizes = np.ceil(n * 1.02 ** np.arange(1, 700))[:, None]
    sizes = sizes[sizes[:, 0] < 1e9]
    passes = _p_value(np.floor(sizes * wrong), np.floor(sizes * accepted), rate) <= DELTA
    enough = np.flatnonzero(passes.any(axis=1))
    return int(sizes[enough[0], 0]) if len(enough) else None


def _p_value(failures: ArrayLike, trials: ArrayLike, rate: float) -> Floats:
    """BinomCDF(failures; trials, rate)."""
    counts: list[Any] = [np.asarray(count, dtype=np.int64) for count in (failures, trials)]
    return np.asarray(bdtr(counts[0], counts[1], rate))


def _ceil(value: float) -> int:
    """A ceiling that floating point cannot push past a whole number, as in 100 * 0.55."""
    return math.ceil(round(value, 9))
