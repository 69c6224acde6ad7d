"""Derives every promise from the calibration images, and refuses the rates that they cannot bear.

The rules are settled in turn, each knowing what the earlier ones defer: out-of-distribution images,
then the limits of single classes, then confidence. A skipped image counts against coverage and
every limit on errors, since the hard ones are skipped first.

An inspection defers every part that does not pass, and promises nothing over good parts and defects
together: the share of defects among its images is not that of the line.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from demur.errors import PromiseError
from demur.options import flag
from demur.promises.definitions import DecisionRule, population
from demur.promises.evidence import GOOD, SKIPPED, Calibration, Origin, Rows
from demur.promises.rates import DEFAULT_COVERAGE, DEFAULT_OOD_RATE, DELTA, Promise, Promises, Rates
from demur.promises.terms import Terms
from demur.promises.thresholds import (
    ErrorTest,
    Threshold,
    ensure_coverage,
    rarely_exceeded,
    statable,
    upper_bound,
)
from demur.tensors import Floats

NO_LABELS = "the last calibration had no labels, so its threshold rests on the one before"
_OWN, _REST = " of that class", " of the other classes"
_GOOD, _DEFECTS = " of different good parts", " of different defects"
_POOLED = ("max_defer", "coverage")
_REFUSALS_SHOWN = 12
_OOD_RANK = 3  # By default, no fewer calibration images than this lie at or past the threshold.
# The mean of the folds is less sure than one fold, and so defers more than the out-of-fold rows.
_OUT_OF_FOLD_CAPACITY = 0.8  # With no such margin, the promise failed in 36 of 200 draws.
_AUDIT_FLAGS = 0.9  # The rest of `ood_rate` is for a drift that is too slow for the audit to show.
_OUT_OF_FOLD_DELTA = 0.01  # For a bound that is only reported, and so has no other slack.


class Certificate:
    """The promises that a calibration supports on its terms, and the rule that keeps them."""

    def __init__(self, calibration: Calibration, terms: Terms, asked: Rates | None = None) -> None:
        """A rate that is `asked` for is certified or refused. Others may come back uncertified."""
        asked = asked or Rates()
        self.calibration, self.terms, self.rates = calibration, terms, asked.over(terms.rates)
        terms.check(self.rates)
        promises = _derive(calibration, terms, self.rates)
        if calibration.earlier is not None:
            promises = _lapsed(promises, NO_LABELS, but=("ood_rate", "max_defer"))
        self.promises = _lapsed(promises, terms.obstacle) if terms.obstacle else promises
        self.rule = DecisionRule.of(self.promises, terms.classes)
        lines = [
            refusal(name, label, promise)
            for name, label, promise in self.promises.each()
            if asked.states(name, label) and not promise.certified
        ]
        refuse(lines, "Calibrate with labels." * any(NO_LABELS in line for line in lines))

    @property
    def caveats(self) -> list[str]:
        """A sentence for each promise that is not certified, and for whatever weakens them all."""
        shortfalls = [] if self.terms.obstacle else self.promises.shortfalls()
        return [*shortfalls, *map(str, self.terms.caveats)]


def refuse_out_of_reach(
    asked: Rates,
    labels: Sequence[str],
    classes: Sequence[str],
    images: int,
    good: str | None = None,
) -> None:
    """Before any work: the limits that not even a perfect model could certify on these `labels`.

    They are the calibration images', which are so many among the `images` of the data. Those
    that are flagged as foreign cannot support `max_error`.
    """
    counts, total = Counter(labels), len(labels)
    ood_rate = asked.ood_rate or _default_ood_rate(asked, total)
    ranks = np.arange(total, dtype=float)
    familiar = ranks <= rarely_exceeded(ranks, ood_rate).value
    answered = int(familiar.sum())
    limits: list[tuple[str, str | None, float | None, int, str]] = [
        ("ood_rate", None, asked.ood_rate, counts[good] if good else total, _GOOD * bool(good)),
        *((name, None, getattr(asked, name), total, "") for name in _POOLED),
        ("max_error", None, asked.max_error, answered, " that a perfect model would answer"),
        *(("max_miss", c, r, counts[c], _OWN) for c, r in (asked.max_miss or {}).items()),
        *(
            ("max_escape", c, r, total - counts[c], _DEFECTS if good else _REST)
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
                refusals.append(refusal(name, label, promise))
    share = f"{total:,} of the {images:,} images calibrate." if total < images else ""
    refuse(refusals, share)


def as_flag(name: str, label: str | None, rate: float) -> str:
    if label and name == "class_coverage":
        return f"{flag(name)} {rate:g}, for {label!r},"
    return f"{flag(name)} {f'{label}=' if label else ''}{rate:g}"


def refusal(name: str, label: str | None, promise: Promise, origin: str = "") -> str:
    return f"{as_flag(name, label, promise.rate)}{origin} cannot be certified: {promise.obstacle}."


def refuse(refusals: list[str], remark: str) -> None:
    if refusals:
        more = len(refusals) - _REFUSALS_SHOWN
        lines = [*refusals[:_REFUSALS_SHOWN], f"Nor can {more:,} more." * (more > 0), remark]
        raise PromiseError("\n".join(filter(None, lines)))


def _derive(calibration: Calibration, terms: Terms, rates: Rates) -> Promises:
    labelled, classes, held = calibration.labelled, terms.classes, terms.held.get("max_error")
    ood = _limit_flags(calibration.rows, terms, rates)
    accept_only = rates.accept_only or []
    rule = DecisionRule(
        ood.threshold, accepted_classes=[*map(classes.index, accept_only)], inspects=terms.inspects
    )
    max_miss, max_escape = (
        {name: limit(labelled, classes.index(name), rule, rate) for name, rate in limits.items()}
        for limit, limits in (
            (_limit_misses, rates.max_miss or {}),
            (_limit_escapes, rates.max_escape or {}),
        )
    )
    coverages = {name: rates.class_coverage for name in classes if rates.class_coverage}
    by_class = Promises(
        good=terms.good,
        ood_rate=ood,
        max_miss=max_miss,
        max_escape=max_escape,
        accept_only=accept_only,
        class_coverage={c: _cover(labelled, classes.index(c), r) for c, r in coverages.items()},
    )
    if terms.inspects:
        return by_class
    rule = DecisionRule.of(by_class, classes)  # All but confidence.
    max_defer, cross_fitted = None, terms.method == "cross-fit"
    delta = _OUT_OF_FOLD_DELTA if cross_fitted else DELTA
    if rates.max_defer:
        usable = _OUT_OF_FOLD_CAPACITY if cross_fitted and calibration.earlier is None else 1
        max_defer = _limit_deferrals(calibration.rows, rule, rates.max_defer, usable)
        max_error = _report_errors(labelled, rule, max_defer.threshold, delta, held or 0)
    elif (max_miss or max_escape) and not (rates.max_error or held):
        # Nothing is known of answers less sure than any that was seen.
        max_error = _report_errors(labelled, rule, float(calibration.grid.thresholds[-1]), delta)
    else:
        max_error = _limit_errors(calibration, rule, rates.max_error, held)
    coverage = _cover(labelled, None, rates.coverage or DEFAULT_COVERAGE)
    pooled = {"max_error": max_error, "coverage": coverage, "max_defer": max_defer}
    return by_class.model_copy(update=pooled)


def _default_ood_rate(rates: Rates, images: int, held: float | None = None) -> float:
    """With few images it gives way, so that no odd one sets the threshold."""
    if rates.max_defer:  # False flags may not use up a review capacity on their own.
        return min(held or DEFAULT_OOD_RATE, rates.max_defer / 2)
    if held or upper_bound(0, images) > DEFAULT_OOD_RATE:
        return held or DEFAULT_OOD_RATE
    return max(DEFAULT_OOD_RATE, statable(upper_bound(_OOD_RANK - 1, images)) or 0)


def _limit_flags(rows: Rows, terms: Terms, rates: Rates) -> Promise:
    """In inspection, a good part that is labelled as a defect is flagged at any threshold."""
    familiar, held = terms.familiar(rows), terms.held.get("ood_rate")
    scores = np.where(terms.inspects & (familiar.predicted != GOOD), np.inf, familiar.ood_score)
    rate = rates.ood_rate or _default_ood_rate(rates, len(scores), held)
    if (held or terms.inspects) and not rates.ood_rate:
        rate = _rarely_flagged(scores, rate).possible_rate or rate
    found = _rarely_flagged(scores, rate * (_AUDIT_FLAGS if Origin.AUDIT in rows.origin else 1))
    found = found if found.certified else _rarely_flagged(scores, rate)
    return _promise(rate, found, len(scores), _GOOD * terms.inspects)


def _rarely_flagged(scores: Floats, rate: float) -> Threshold:
    """An infinite score is flagged whatever the threshold."""
    found, always = rarely_exceeded(scores, rate), np.isinf(scores)
    if always.any() and not (found.certified and found.value < np.inf):
        possible = statable(upper_bound(int(always.sum()), len(scores)))
        return Threshold(float(scores[~always].max(initial=0)), False, None, possible)
    return found


def _limit_errors(
    calibration: Calibration, rule: DecisionRule, asked: float | None, held: float | None
) -> Promise:
    rows, grid = calibration.labelled, calibration.grid
    fresh = rows[grid.rows_used :]
    errors = rule.outcomes(fresh).failures("max_error", at_worst=True)
    test = ErrorTest(fresh.confidence, errors, grid)
    found = test.at(rate := asked or held or test.within_reach(grid.default_error))
    if found.possible_rate and not asked:  # A held limit becomes the one that its refusal offers.
        bound, start = test.bound(rate)
        rate, found = found.possible_rate if held else bound or rate, start
    if found.images_needed:  # Some of any further images would go to the grid too.
        found = found._replace(images_needed=found.images_needed * len(rows) // len(fresh))
    return _promise(rate, found, len(rows))


def _limit_misses(rows: Rows, index: int, rule: DecisionRule, rate: float) -> Promise:
    """An image that would be missed is caught if the class's probability is high enough."""
    missed, counts = rule.outcomes(rows).failures("max_miss", index, at_worst=True)
    members = int(np.sum(rows.label[counts] >= 0))
    found = rarely_exceeded(
        -np.where(missed, rows.probabilities[:, index], 1)[counts], rate, members
    )
    return _promise(rate, found._replace(value=max(0, -found.value)), members, _OWN)


def _limit_escapes(rows: Rows, index: int, rule: DecisionRule, rate: float) -> Promise:
    """An image that would escape is caught by its low confidence, or a defect by its high score."""
    escaped, counts = rule.outcomes(rows).failures("max_escape", index, at_worst=True)
    if rule.inspects:
        defects = int(population("max_escape", rows.label, index, inspects=True).sum())
        scores = np.where(escaped, rows.ood_score, rule.max_ood_score)[counts]
        found = rarely_exceeded(-scores, rate, defects)
        threshold = -found.value if defects else rule.max_ood_score
        return _promise(rate, found._replace(value=threshold), defects, _DEFECTS)
    others = int(np.sum(rows.label[counts] >= 0))
    least = 1 / rows.probabilities.shape[1]  # No answer is less sure.
    found = rarely_exceeded(np.where(escaped, rows.confidence, least)[counts], rate, others)
    return _promise(rate, found._replace(value=min(1, found.value)), others, _REST)


def _limit_deferrals(rows: Rows, rule: DecisionRule, rate: float, usable: float) -> Promise:
    deferred, counts = rule.outcomes(rows).failures("max_defer")
    found = rarely_exceeded(np.where(deferred, np.inf, -rows.confidence)[counts], usable * rate)
    if found.possible_rate:
        found = found._replace(possible_rate=statable(found.possible_rate / usable))
    if found.value < np.inf:
        return _promise(rate, found._replace(value=-found.value), len(rows))
    obstacle = (
        f"`ood` and the limits of single classes alone defer {deferred.mean():.1%} of the "
        f"{len(rows):,} calibration images"
    )
    if possible := statable(upper_bound(int(deferred.sum()), len(rows)) / usable):
        obstacle += f"; those allow {possible:g}"
    return Promise(rate=rate, threshold=0, certified=False, obstacle=obstacle)


def _report_errors(
    rows: Rows, rule: DecisionRule, threshold: float, delta: float, least: float = 0
) -> Promise:
    outcomes = replace(rule, min_confidence=threshold).outcomes(rows)
    wrong = outcomes.failures("max_error", at_worst=True).counted
    rate = max(least, upper_bound(int(wrong.sum()), len(wrong), delta))
    obstacle = None if rate < 1 else "no calibration image is both accepted and right"
    return Promise(rate=rate, threshold=threshold, certified=not obstacle, obstacle=obstacle)


def _cover(rows: Rows, index: int | None, rate: float) -> Promise:
    skipped = rows.probabilities[rows.label == SKIPPED]
    at_worst = skipped.min(axis=1) if index is None else skipped[:, index]
    members = np.append(rows.label_probability[population("coverage", rows.label, index)], at_worst)
    return _promise(rate, ensure_coverage(members, rate), len(members), _OWN * (index is not None))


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


def _lapsed(promises: Promises, obstacle: str, but: Sequence[str] = ()) -> Promises:
    """The same thresholds, which now promise nothing."""
    lapsed: dict[str, Any] = {}
    for name, label, promise in promises.each():
        if name not in but:
            why = {"certified": False, "obstacle": obstacle, "images_needed": None}
            promise = promise.model_copy(update=why)
            lapsed[name] = promise if label is None else lapsed.get(name, {}) | {label: promise}
    return promises.model_copy(update=lapsed)
