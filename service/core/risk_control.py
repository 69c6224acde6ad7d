"""Derives every threshold from the calibration images: binomial tests and conformal prediction.

The rules are settled in turn, each knowing what the earlier ones defer: out-of-distribution images,
then the limits of single classes, then confidence. A grid of version 1 comes from a bundle of
format 1, and gets the thresholds that it was released with.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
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
    thresholds_by_index,
)
from demur.service.core.tensors import Floats, Integers, Mask

_NO_LABELS = "the last calibration had no labels, so its threshold rests on the one before"
_OWN, _REST = " of that class", " of the other classes"
_POOLED = ("ood_rate", "max_defer", "coverage")
_REFUSALS_SHOWN = 12
_OOD_RANK = 3  # By default, no fewer calibration images than this lie at or past the threshold.
# The mean of the folds is less sure than one fold, and so defers more than the out-of-fold rows.
_OUT_OF_FOLD_CAPACITY = 0.8
_PESSIMISM = 1.5  # A test is planned for so many times the errors that the grid expects.


class Threshold(NamedTuple):
    """When it is not certified, `value` is the plain empirical one."""

    value: float
    certified: bool = True
    images_needed: int | None = None  # None when no number of images would do.
    possible_rate: float | None = None  # What these images could certify instead.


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
            refusals.append(_refusal(name, label, promise, typed))
    _refuse(refusals, "Calibrate with labels." if any(_NO_LABELS in r for r in refusals) else "")
    return promises


def refuse_out_of_reach(
    asked: Rates, labels: Sequence[str], classes: Sequence[str], images: int, for_grid: int = 0
) -> None:
    """Before any work: the limits that not even a perfect model could certify on these `labels`.

    They are the calibration images', which are so many among the `images` of the data. Those
    that serve `for_grid`, or are flagged as foreign, cannot support `max_error`.
    """
    counts, total = Counter(labels), len(labels)
    ood_rate = asked.ood_rate or _default_ood_rate(asked, total, ThresholdGrid.version)
    ranks = np.arange(total, dtype=float)
    familiar = ranks <= rarely_exceeded(ranks, ood_rate).value
    answered = int(familiar.mean() * (total - for_grid))
    limits: list[tuple[str, str | None, float | None, int, str]] = [
        *((name, None, getattr(asked, name), total, "") for name in _POOLED),
        ("max_error", None, asked.max_error, answered, " that a perfect model would answer"),
        *(("max_miss", c, r, counts[c], _OWN) for c, r in (asked.max_miss or {}).items()),
        *(
            ("max_escape", c, r, total - counts[c], _REST)
            for c, r in (asked.max_escape or {}).items()
        ),
        *(("class_coverage", c, asked.class_coverage, counts[c], _OWN) for c in classes),
    ]
    refusals = []
    for name, label, rate, n, which in limits:
        if rate is not None:
            test = ensure_coverage if name.endswith("coverage") else rarely_exceeded
            promise = _promise(rate, test(np.zeros(n), rate), n, which)
            if not promise.certified:
                refusals.append(_refusal(name, label, promise))
    share = f"{total:,} of the {images:,} images calibrate." if total < images else ""
    _refuse(refusals, share)


def as_flag(name: str, label: str | None, rate: float) -> str:
    if label and name == "class_coverage":
        return f"{flag(name)} {rate:g}, for {label!r},"
    return f"{flag(name)} {f'{label}=' if label else ''}{rate:g}"


def _refusal(name: str, label: str | None, promise: Promise, typed: bool = True) -> str:
    rate = as_flag(name, label, promise.rate)
    origin = "" if typed else ", stored in the bundle,"
    return f"{rate}{origin} cannot be certified: {promise.obstacle}."


def _refuse(refusals: list[str], remark: str) -> None:
    if refusals:
        more = len(refusals) - _REFUSALS_SHOWN
        lines = [*refusals[:_REFUSALS_SHOWN], f"Nor can {more:,} more." * (more > 0), remark]
        raise PromiseError("\n".join(filter(None, lines)))


def _derive(calibration: Calibration, rates: Rates, classes: Sequence[str]) -> Promises:
    rows, labelled, grid = calibration.rows, calibration.labelled, calibration.grid
    ood_rate = rates.ood_rate or _default_ood_rate(rates, len(rows), grid.version)
    ood = _promise(ood_rate, rarely_exceeded(rows.ood_score, ood_rate), len(rows))
    accept_only = rates.accept_only or []
    if accept_only or rates.max_escape:  # Format 1 gave no answers under these.
        grid = replace(grid, version=ThresholdGrid.version)
    rule = DeferralRule(ood.threshold, accepted_classes=[*map(classes.index, accept_only)])
    max_miss, max_escape = (
        {name: limit(labelled, classes.index(name), rule, rate) for name, rate in limits.items()}
        for limit, limits in (
            (_limit_misses, rates.max_miss or {}),
            (_limit_escapes, rates.max_escape or {}),
        )
    )
    rule = replace(  # All but confidence.
        rule,
        miss_probabilities=thresholds_by_index(max_miss, classes),
        escape_confidences=thresholds_by_index(max_escape, classes),
    )

    max_defer = None
    if rates.max_defer:
        traffic = calibration.traffic
        usable = _OUT_OF_FOLD_CAPACITY if grid.cross_fitted and calibration.earlier is None else 1
        max_defer = _limit_deferrals(traffic, rule.accepts(traffic), rates.max_defer, usable)
        max_error = _report_errors(labelled, rule, max_defer.threshold)
    elif not rates.max_error and (max_miss or max_escape) and grid.version > 1:
        max_error = _report_errors(labelled, rule, _lowest_confidence(calibration))
    else:
        max_error = _certify_errors(labelled, rule, grid, rates.max_error)
    by_class = {}
    if rates.class_coverage:
        by_class = {
            name: _cover(labelled[labelled.label == index], rates.class_coverage, _OWN)
            for index, name in enumerate(classes)
        }
    return Promises(
        ood_rate=ood,
        max_error=max_error,
        coverage=_cover(labelled, rates.coverage or DEFAULT_COVERAGE),
        max_defer=max_defer,
        max_miss=max_miss,
        max_escape=max_escape,
        accept_only=accept_only,
        class_coverage=by_class,
    )


def _default_ood_rate(rates: Rates, images: int, version: int) -> float:
    """With few images it gives way, so that no odd one sets the threshold."""
    if rates.max_defer:  # False flags may not use up a review capacity on their own.
        return min(DEFAULT_OOD_RATE, rates.max_defer / 2)
    if version == 1 or upper_bound(0, images) > DEFAULT_OOD_RATE:
        return DEFAULT_OOD_RATE
    return max(DEFAULT_OOD_RATE, _statable(upper_bound(_OOD_RANK - 1, images)) or 0)


def _lowest_confidence(calibration: Calibration) -> float:
    """Nothing is known of answers less sure than any that was seen."""
    return float(calibration.grid.thresholds[-1] or calibration.labelled.confidence.min())


def _certify_errors(
    rows: Rows, rule: DeferralRule, grid: ThresholdGrid, asked: float | None
) -> Promise:
    """If a default fails its first test, it becomes the bound that this same test supports."""
    fresh = rows[grid.rows_used :]
    eligible, adapts = rule.accepts(fresh), asked is None and grid.version > 1
    rate = asked or grid.default_error
    if adapts:
        planned = _planned(fresh.confidence, eligible, grid)
        rate = _statable(max(rate, min(map(upper_bound, *planned)))) or rate
    found = limit_errors(fresh.confidence, fresh.wrong, eligible, grid, rate)
    if adapts and found.possible_rate:
        start = _start(fresh.confidence, eligible, grid, rate)
        rate, found = found.possible_rate, Threshold(float(grid.thresholds[start]))
    if found.images_needed:  # Some of any further images would go to the grid too.
        found = found._replace(images_needed=found.images_needed * len(rows) // len(fresh))
    if asked and found.possible_rate:  # One that would pass if it were asked for.
        tried = (_statable(asked * 1.1**step) for step in range(1, 200))
        passing = (
            each
            for each in takewhile(bool, tried)
            if each and _passed_steps(fresh.confidence, fresh.wrong, eligible, grid, each)[1]
        )
        found = found._replace(possible_rate=next(passing, None))
    return _promise(rate, found, len(rows))


def _limit_misses(rows: Rows, index: int, rule: DeferralRule, rate: float) -> Promise:
    """An image of the class is missed when nothing catches it and its probability is too low."""
    members = rows[rows.label == index]
    caught = (members.predicted == index) | ~rule.accepts(members)
    found = rarely_exceeded(-np.where(caught, 1, members.label_probability), rate)
    found = found._replace(value=max(0, -found.value))
    return _promise(rate, found, len(members), _OWN)


def _limit_escapes(rows: Rows, index: int, rule: DeferralRule, rate: float) -> Promise:
    """An image of another class escapes when nothing catches it and it is too surely this one."""
    others = rows[rows.label != index]
    passing = (others.predicted == index) & rule.accepts(others)
    least = 1 / rows.probabilities.shape[1]  # No answer is less sure.
    found = rarely_exceeded(np.where(passing, others.confidence, least), rate)
    return _promise(rate, found._replace(value=min(1, found.value)), len(others), _REST)


def _limit_deferrals(rows: Rows, eligible: Mask, rate: float, usable: float) -> Promise:
    found = rarely_exceeded(np.where(eligible, -rows.confidence, np.inf), usable * rate)
    if found.possible_rate:
        found = found._replace(possible_rate=_statable(found.possible_rate / usable))
    if found.value < np.inf:
        return _promise(rate, found._replace(value=-found.value), len(rows))
    obstacle = (
        f"`ood` and the limits of single classes alone defer {1 - eligible.mean():.1%} of the "
        f"{len(rows):,} calibration images"
    )
    if possible := _statable(upper_bound(int(np.sum(~eligible)), len(rows)) / usable):
        obstacle += f"; those allow {possible:g}"
    return Promise(rate=rate, threshold=0, certified=False, obstacle=obstacle)


def _report_errors(rows: Rows, rule: DeferralRule, threshold: float) -> Promise:
    accepted = replace(rule, min_confidence=threshold).accepts(rows)
    rate = upper_bound(int(rows.wrong[accepted].sum()), int(accepted.sum()))
    obstacle = None if rate < 1 else "no calibration image is both accepted and right"
    return Promise(rate=rate, threshold=threshold, certified=not obstacle, obstacle=obstacle)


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
    if obstacle and found.possible_rate:
        obstacle += f"; those allow {found.possible_rate:g}"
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
            "max_escape": {name: lapsed(p) for name, p in promises.max_escape.items()},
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
    empirical = float(descending[int(rate * n)]) if n else math.inf
    return Threshold(empirical, False, needed, _statable(upper_bound(0, n)))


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
    possible = _statable(upper_bound(errors[start], accepted[start]))
    return Threshold(float(empirical), False, needed, possible)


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


def ensure_coverage(label_probabilities: Floats, coverage: float) -> Threshold:
    """Split conformal prediction: the ⌈(n+1)·coverage⌉-th largest true-class probability."""
    n = len(label_probabilities)
    rank = _ceil((n + 1) * coverage)
    if rank <= n:
        return Threshold(float(np.sort(label_probabilities)[n - rank]))
    # Sets of every class do cover, but only because they say nothing.
    possible = math.floor(100 * n / (n + 1)) / 100
    return Threshold(0, False, _ceil(coverage / (1 - coverage)), possible)


def upper_bound(failures: float, trials: float) -> float:
    """The Clopper–Pearson bound on a rate, at confidence 1−δ."""
    if failures == trials:
        return 1.0
    return float(betaincinv(failures + 1, trials - failures, 1 - DELTA))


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


def _statable(rate: float) -> float | None:
    """Rounded up to two digits. None if it then promises nothing."""
    scale = 10 ** (1 - math.floor(math.log10(rate)))
    rounded: float = _ceil(rate * scale) / scale
    return rounded if rounded < 1 else None


def _ceil(value: float) -> int:
    """A ceiling that floating point cannot push past a whole number, as in 100 * 0.55."""
    return math.ceil(round(value, 9))
