"""Derives every promise from the calibration images, and refuses the rates that they cannot bear.

The rules are settled in turn, each knowing what the earlier ones defer: out-of-distribution images,
then the limits of single classes, then confidence. A grid of version 1 comes from a bundle of
format 1, and gets the thresholds that it was released with.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.errors import PromiseError
from demur.options import flag
from demur.promises.evidence import Calibration, Rows, ThresholdGrid
from demur.promises.rates import (
    DEFAULT_COVERAGE,
    DEFAULT_OOD_RATE,
    DELTA,
    DeferralRule,
    Promise,
    Promises,
    Rates,
    thresholds_by_index,
)
from demur.promises.thresholds import (
    Threshold,
    ensure_coverage,
    limit_errors,
    limit_errors_near,
    next_passing_rate,
    rarely_exceeded,
    statable,
    upper_bound,
)
from demur.tensors import Mask

_NO_LABELS = "the last calibration had no labels, so its threshold rests on the one before"
_OWN, _REST = " of that class", " of the other classes"
_POOLED = ("ood_rate", "max_defer", "coverage")
_REFUSALS_SHOWN = 12
_OOD_RANK = 3  # By default, no fewer calibration images than this lie at or past the threshold.
# The mean of the folds is less sure than one fold, and so defers more than the out-of-fold rows.
_OUT_OF_FOLD_CAPACITY = 0.8
_OUT_OF_FOLD_DELTA = 0.01  # For a bound that is only reported, and so has no other slack.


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
        max_error = _report_errors(labelled, rule, max_defer.threshold, grid)
    elif not rates.max_error and (max_miss or max_escape) and grid.version > 1:
        max_error = _report_errors(labelled, rule, _lowest_confidence(calibration), grid)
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
    return max(DEFAULT_OOD_RATE, statable(upper_bound(_OOD_RANK - 1, images)) or 0)


def _lowest_confidence(calibration: Calibration) -> float:
    """Nothing is known of answers less sure than any that was seen."""
    return float(calibration.grid.thresholds[-1] or calibration.labelled.confidence.min())


def _certify_errors(
    rows: Rows, rule: DeferralRule, grid: ThresholdGrid, asked: float | None
) -> Promise:
    fresh = rows[grid.rows_used :]
    eligible, adapts = rule.accepts(fresh), asked is None and grid.version > 1
    rate = asked or grid.default_error
    evidence = fresh.confidence, fresh.wrong, eligible, grid
    if adapts:
        rate, found = limit_errors_near(*evidence, rate)
    else:
        found = limit_errors(*evidence, rate)
    if found.images_needed:  # Some of any further images would go to the grid too.
        found = found._replace(images_needed=found.images_needed * len(rows) // len(fresh))
    if asked and found.possible_rate:
        found = found._replace(possible_rate=next_passing_rate(*evidence, asked))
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
        found = found._replace(possible_rate=statable(found.possible_rate / usable))
    if found.value < np.inf:
        return _promise(rate, found._replace(value=-found.value), len(rows))
    obstacle = (
        f"`ood` and the limits of single classes alone defer {1 - eligible.mean():.1%} of the "
        f"{len(rows):,} calibration images"
    )
    if possible := statable(upper_bound(int(np.sum(~eligible)), len(rows)) / usable):
        obstacle += f"; those allow {possible:g}"
    return Promise(rate=rate, threshold=0, certified=False, obstacle=obstacle)


def _report_errors(
    rows: Rows, rule: DeferralRule, threshold: float, grid: ThresholdGrid
) -> Promise:
    accepted = replace(rule, min_confidence=threshold).accepts(rows)
    delta = _OUT_OF_FOLD_DELTA if grid.cross_fitted else DELTA
    rate = upper_bound(int(rows.wrong[accepted].sum()), int(accepted.sum()), delta)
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
