"""Derives every threshold from a bundle's calibration images.

The rules are settled in turn, each knowing what the earlier ones defer: foreign images, then the
limits of single classes, then confidence.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from service.core.arrays import Mask
from service.core.calibration import Calibration, Rows
from service.core.errors import PromiseError
from service.core.flags import flag
from service.core.promises import Promise, Promises
from service.core.rates import DEFAULT_COVERAGE, DEFAULT_OOD_RATE, Rates
from service.core.thresholds import (
    Threshold,
    ensure_coverage,
    limit_errors,
    rarely_exceeded,
    upper_bound,
)

_NO_LABELS = "the last calibration had no labels, so its threshold rests on the one before"
_REFUSALS_SHOWN = 3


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


def possible_misses(rows: Rows, limits: Mapping[str, Promise], classes: Sequence[str]) -> Mask:
    """The rows that got another label while a limited class was too probable."""
    found = np.zeros(len(rows), bool)
    for name, limit in limits.items():
        index = classes.index(name)
        found |= (rows.predicted != index) & (rows.probabilities[:, index] >= limit.threshold)
    return found


def _derive(calibration: Calibration, rates: Rates, classes: Sequence[str]) -> Promises:
    rows, labelled = calibration.rows, calibration.labelled
    # False flags may not use up a review capacity on their own.
    ood_rate = rates.ood_rate or min(DEFAULT_OOD_RATE, (rates.max_defer or 1) / 2)
    ood = _promise(ood_rate, rarely_exceeded(rows.ood_score, ood_rate), len(rows))
    max_miss = {
        name: _limit_misses(labelled, classes.index(name), ood, rate)
        for name, rate in (rates.max_miss or {}).items()
    }

    def eligible(part: Rows) -> Mask:
        return (part.ood_score <= ood.threshold) & ~possible_misses(part, max_miss, classes)

    max_defer = None
    if rates.max_defer:
        max_defer = _limit_deferrals(
            calibration.traffic, eligible(calibration.traffic), rates.max_defer
        )
        max_error = _report_errors(labelled, eligible(labelled), max_defer)
    else:
        grid = calibration.grid
        fresh, rate = labelled[grid.rows_used :], rates.max_error or grid.default_error
        found = limit_errors(fresh.confidence, fresh.wrong, eligible(fresh), grid, rate)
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
    caught = (members.predicted == index) | (members.ood_score > ood.threshold)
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


def _report_errors(rows: Rows, eligible: Mask, max_defer: Promise) -> Promise:
    accepted = eligible & (rows.confidence >= max_defer.threshold)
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
