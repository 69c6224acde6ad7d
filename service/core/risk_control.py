"""Derives every threshold from the calibration images: binomial tests and conformal prediction.

The rules are settled in turn, each knowing what the earlier ones defer: out-of-distribution images,
then the limits of single classes, then confidence.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betaincinv

from demur.service.core.calibration import Calibration, Rows, ThresholdGrid
from demur.service.core.errors import PromiseError
from demur.service.core.options import flag
from demur.service.core.promises import (
    DEFAULT_COVERAGE,
    DEFAULT_OOD_RATE,
    DELTA,
    DeferralRule,
    Promise,
    Promises,
    Rates,
)
from demur.service.core.tensors import Floats, Mask

_NO_LABELS = "the last calibration had no labels, so its threshold rests on the one before"
_REFUSALS_SHOWN = 3


class Threshold(NamedTuple):
    """When it is not certified, `value` is the plain empirical one."""

    value: float
    certified: bool = True
    images_needed: int | None = None  # None when no number of images would do.


def derive_promises(
    calibration: Calibration, asked: Rates, classes: Sequence[str] = (), stored: Rates | None = None
) -> Promises:
    """Defaults may come back uncertified; a rate that was asked for is certified or refused.

    `stored` are the bundle's own rates. They count as asked for, unless its labels are out of date.
    """
    rates = asked.over(stored or Rates())
    rates.check_classes(classes)
    promises = _derive(calibration, rates, classes)
    if calibration.earlier is not None:
        promises = _without_labels(promises)
    refusals = []
    for name, label, promise in promises.each():
        typed, lapsed = _was_asked(asked, name, label), promise.obstacle == _NO_LABELS
        if not promise.certified and (typed or (_was_asked(rates, name, label) and not lapsed)):
            rate = f"{flag(name)} {f'{label}=' if label else ''}{promise.rate:g}"
            remedy = "Calibrate with labels" if lapsed else "Give a looser rate, or more images"
            refusals.append(
                f"{rate}{'' if typed else ', stored in the bundle,'} cannot be certified: "
                f"{promise.obstacle}. {remedy}."
            )
    if refusals:
        raise PromiseError(" ".join(refusals[:_REFUSALS_SHOWN]))
    return promises


def _derive(calibration: Calibration, rates: Rates, classes: Sequence[str]) -> Promises:
    rows, labelled = calibration.rows, calibration.labelled
    # False flags may not use up a review capacity on their own.
    ood_rate = rates.ood_rate or min(DEFAULT_OOD_RATE, (rates.max_defer or 1) / 2)
    ood = _promise(ood_rate, rarely_exceeded(rows.ood_score, ood_rate), len(rows))
    max_miss = {
        name: _limit_misses(labelled, classes.index(name), ood, rate)
        for name, rate in (rates.max_miss or {}).items()
    }

    misses = {classes.index(name): limit.threshold for name, limit in max_miss.items()}
    rule = DeferralRule(ood.threshold, miss_probabilities=misses)  # All but confidence.

    max_defer = None
    if rates.max_defer:
        max_defer = _limit_deferrals(
            calibration.traffic, rule.accepts(calibration.traffic), rates.max_defer
        )
        max_error = _report_errors(labelled, rule, max_defer)
    else:
        grid = calibration.grid
        fresh, rate = labelled[grid.rows_used :], rates.max_error or grid.default_error
        found = limit_errors(fresh.confidence, fresh.wrong, rule.accepts(fresh), grid, rate)
        if found.images_needed:  # Some of any further images would go to the grid too.
            found = found._replace(images_needed=found.images_needed * len(labelled) // len(fresh))
        max_error = _promise(rate, found, len(labelled))
    by_class = {}
    if rates.class_coverage:
        by_class = {
            name: _cover(labelled[labelled.label == index], rates.class_coverage, " of that class")
            for index, name in enumerate(classes)
        }
    return Promises(
        ood_rate=ood,
        max_error=max_error,
        coverage=_cover(labelled, rates.coverage or DEFAULT_COVERAGE),
        max_defer=max_defer,
        max_miss=max_miss,
        class_coverage=by_class,
    )


def _limit_misses(rows: Rows, index: int, ood: Promise, rate: float) -> Promise:
    """An image of the class is missed when nothing catches it and its probability is too low."""
    members = rows[rows.label == index]
    caught = (members.predicted == index) | ~DeferralRule(ood.threshold).accepts(members)
    found = rarely_exceeded(-np.where(caught, 1, members.label_probability), rate)
    found = found._replace(value=max(0, -found.value))
    return _promise(rate, found, len(members), " of that class")


def _limit_deferrals(rows: Rows, eligible: Mask, rate: float) -> Promise:
    found = rarely_exceeded(np.where(eligible, -rows.confidence, np.inf), rate)
    if found.value < np.inf:
        return _promise(rate, found._replace(value=-found.value), len(rows))
    obstacle = (
        f"`ood` and --max-miss alone defer {1 - eligible.mean():.1%} of the {len(rows):,} "
        "calibration images"
    )
    return Promise(rate=rate, threshold=0, certified=False, obstacle=obstacle)


def _report_errors(rows: Rows, rule: DeferralRule, max_defer: Promise) -> Promise:
    accepted = replace(rule, min_confidence=max_defer.threshold).accepts(rows)
    rate = upper_bound(int(rows.wrong[accepted].sum()), int(accepted.sum()))
    return Promise(rate=rate, threshold=max_defer.threshold, certified=True)


def _cover(rows: Rows, rate: float, which: str = "") -> Promise:
    return _promise(rate, ensure_coverage(rows.label_probability, rate), len(rows), which)


def _promise(rate: float, found: Threshold, images: int, which: str = "") -> Promise:
    obstacle = None
    if found.images_needed:
        obstacle = (
            f"it needs about {found.images_needed:,} calibration images{which}, "
            f"and there are {images:,}"
        )
    elif not found.certified:
        obstacle = f"no threshold reaches it on the {images:,} calibration images"
    return Promise(
        rate=rate,
        threshold=found.value,
        certified=found.certified,
        obstacle=obstacle,
        images_needed=found.images_needed,
    )


def _without_labels(promises: Promises) -> Promises:
    def lapsed(promise: Promise) -> Promise:
        return Promise(
            rate=promise.rate, threshold=promise.threshold, certified=False, obstacle=_NO_LABELS
        )

    return promises.model_copy(
        update={
            "max_error": lapsed(promises.max_error),
            "coverage": lapsed(promises.coverage),
            "max_miss": {name: lapsed(p) for name, p in promises.max_miss.items()},
            "class_coverage": {name: lapsed(p) for name, p in promises.class_coverage.items()},
        }
    )


def _was_asked(rates: Rates, name: str, label: str | None) -> bool:
    value = getattr(rates, name)
    return label in value if isinstance(value, dict) else value is not None


def rarely_exceeded(scores: Floats, rate: float) -> Threshold:
    """The k-th largest score, for the largest k with BinomCDF(k-1; n, rate) ≤ δ."""
    n = len(scores)
    descending = np.sort(scores)[::-1]
    if k := int(np.count_nonzero(_p_value(np.arange(n), n, rate) <= DELTA)):
        return Threshold(float(descending[k - 1]))
    needed = math.ceil(math.log(DELTA) / math.log1p(-rate))
    return Threshold(float(descending[int(rate * n)]) if n else math.inf, False, needed)


def limit_errors(
    confidence: Floats, wrong: Mask, eligible: Mask, grid: ThresholdGrid, rate: float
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


def _comfortable_start(grid: ThresholdGrid, n: int, rate: float) -> int:
    """The strictest point that validation expects to pass tenfold, or else its best point."""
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
