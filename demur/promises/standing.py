"""How a promise stands on some labelled images: in counts, in a verdict and in words."""

from collections import Counter
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import betaincinv
from scipy.stats import betabinom, binom

from demur.promises.definitions import Outcomes
from demur.promises.evidence import SKIPPED, is_defect
from demur.promises.rates import Promise
from demur.promises.risk_control import Certificate
from demur.promises.thresholds import fewest_images, statable, upper_bound
from demur.tensors import Integers, Mask

Verdict = Literal["better", "worse", "no clear difference"]
Standing = Literal[
    "kept", "within sampling error", "broken", "untested", "too few images", "not certified"
]

TAIL = 0.025  # Outside each end of an interval.
MIN_FOR_VERDICT = 30  # With fewer, resampling understates the error too much for a verdict.
NEAR_CHANCE = 0.15  # Of the way from chance to perfection.
RARE = 0.4  # A class with less than this much of an even share of the images.
USUAL_ESCAPE = 0.1  # The limit for which a summary counts the defects that are still needed.

_RARE_SHOWN = 5
_TITLES = {
    "ood_rate": "Flagged as foreign",
    "max_error": "Wrong, if not deferred",
    "coverage": "True class in the set",
    "max_defer": "Deferred",
    "max_miss": "Accepted as another class",
    "max_escape": "Another class accepted as it",
    "class_coverage": "True class in the set",
}
_INSPECTION_TITLES = {"ood_rate": "Good parts flagged", "max_escape": "Defects that pass"}


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Estimate(Result):
    """With its 95% interval."""

    value: float = Field(
        description="The figure as measured on the images, in the unit of its metric."
    )
    low: float = Field(description="The lower end of the 95% confidence interval of `value`.")
    high: float = Field(description="The upper end of the 95% confidence interval of `value`.")


class Share(Estimate):
    """With its exact binomial interval."""

    value: float = Field(description="`count` divided by `of`, from 0 to 1.")
    count: int = Field(description="How many of the images it happened to.")
    of: int = Field(description="How many images it was measured on.")


class Difference(Estimate):
    """One figure minus another, on the same images."""

    value: float = Field(
        description="The first figure minus the second, in the unit of their metric. In an "
        "evaluation, the first is Demur's."
    )
    verdict: Verdict = Field(
        description="Whether the first is better or worse than the second. There is no clear "
        "difference if the interval holds 0, or if an evaluation has fewer than 30 images."
    )


class PromiseCheck(Result):
    name: str = Field(
        description="Which promise this is, as a field of `Promises`, such as `max_error`."
    )
    label: str | None = Field(description="Its class, if it is about one.")
    rate: float = Field(
        description="The promised share, from 0 to 1. It is a minimum for `coverage` and "
        "`class_coverage`, and a maximum for the others."
    )
    threshold: float | None = Field(description="Null where it is infinite.")
    certified: bool = Field(
        description="The calibration images support the promise. When false, the threshold "
        "promises nothing."
    )
    measured: Share | None = Field(
        description="The share that `rate` is about, as found on these images. Null if none of "
        "them counts for this promise."
    )
    standing: Standing = Field(
        description="It is `kept` if enough images meet `rate`, and `broken` if they miss it by "
        "more than chance explains. It is `untested` if no image counts, or only calibration "
        "images do."
    )


def share_of(events: Mask) -> Share:
    """With its Clopper–Pearson interval, which stays honest at 0 and at 1."""
    count, of = int(events.sum()), len(events)
    low = betaincinv(count, of - count + 1, TAIL) if count else 0
    high = betaincinv(count + 1, of - count, 1 - TAIL) if count < of else 1
    return Share(value=count / of, low=low, high=high, count=count, of=of)


def check_promises(certificate: Certificate, outcomes: Outcomes, tests: Mask) -> list[PromiseCheck]:
    """Any image can show that a promise is broken, but only those that `tests` that it is kept."""
    promises = list(certificate.promises.each())
    alike, checks = Counter(name for name, _, _ in promises), []
    for name, label, promise in promises:
        index, covers = certificate.terms.index(label), name.endswith("coverage")
        limit = 1 - promise.rate if covers else promise.rate
        size = certificate.calibration.images_of(index) if covers else None
        failed = outcomes.failures(name, index).counted
        if (found := standing(failed, limit, alike[name], size)) != "broken":
            fresh = outcomes[tests].failures(name, index).counted
            failed, found = (
                fresh if len(fresh) else failed,
                standing(fresh, limit, alike[name], size),
            )
        checks.append(
            PromiseCheck(
                name=name,
                label=label,
                rate=promise.rate,
                threshold=promise.threshold if np.isfinite(promise.threshold) else None,
                certified=promise.certified,
                measured=share_of(failed ^ covers) if len(failed) else None,
                standing=found if promise.certified or found == "broken" else "not certified",
            )
        )
    return checks


def standing(
    failures: Mask, limit: float, tests: int = 1, averaged_over: int | None = None
) -> Standing:
    """A limit is broken when chance would rarely give so many failures, in any of `tests` tries.

    One that holds only on average over calibration sets of some size also varies with that set.
    """
    count, trials = int(failures.sum()), len(failures)
    if not trials:
        return "untested"
    if count <= round(limit * trials, 9):
        return "kept" if trials >= max(MIN_FOR_VERDICT, round(1 / limit, 9)) else "too few images"
    if averaged_over is None:
        chance = binom.sf(count - 1, trials, limit)
    else:
        size = averaged_over + 1
        chance = betabinom.sf(count - 1, trials, size * limit, size * (1 - limit))
    return "broken" if chance < TAIL / tests else "within sampling error"


def rare_class_remarks(certificate: Certificate, outcomes: Outcomes) -> list[str]:
    """A pooled promise can hold while most of a rare class gets through. The rarest come first."""
    if certificate.terms.inspects:  # It makes none.
        return []
    classes, promises, remarks = certificate.terms.classes, certificate.promises, []
    counts = np.bincount(outcomes.label[outcomes.label >= 0], minlength=len(classes))
    rare = np.flatnonzero((counts > 0) & (counts < RARE * counts.mean()))
    for index in sorted(rare.tolist(), key=counts.__getitem__):
        missed, name = outcomes.failures("max_miss", index).counted, classes[index]
        if name not in promises.max_miss and not promises.max_escape.keys() - {name}:
            remarks.append(
                f"{name!r} is rare and has no limit of its own: {missed.sum()} of its "
                f"{len(missed)} images ({missed.mean():.0%}) got through under another label. "
                "--max-miss CLASS=RATE sets one."
            )
    return remarks[:_RARE_SHOWN]


def inspection_summary(certificate: Certificate, outcomes: Outcomes) -> list[str]:
    """In a plant's words. A limit on escapes comes first, since someone has stated it."""
    promises, good = certificate.promises, str(certificate.terms.good)
    alarms, escapes = promises.ood_rate, promises.max_escape.get(good)
    sent, passed = outcomes.good_deferred.counted, outcomes.escaped.counted
    defers_more = escapes or promises.max_miss or good not in (promises.accept_only or [good])
    parts = _of_a_hundred("good parts", "go to a person", sent, None if defers_more else alarms)
    if defers_more and alarms.certified:
        parts += (
            f" The certified limit of {100 * alarms.rate:g} covers only the parts that look "
            "unusual, and your other limits hold back more."
        )
    defects = _of_a_hundred("defects", "pass", passed, escapes)
    labels = certificate.calibration.labelled.label
    if escapes and (skipped := np.sum(labels == SKIPPED)):
        parts += f" The {skipped:,} skipped images count as defects that must not pass: label them."
    if escapes:
        return [defects, parts]
    known = int(is_defect(labels).sum())
    if (more := fewest_images(USUAL_ESCAPE) - known) > 0:
        remedy = (
            f"To certify that at most {100 * USUAL_ESCAPE:g} of 100 do takes {more}"
            f"{' more' * bool(known)} labelled defects, from a folder or the audit."
        )
    else:
        least = statable(upper_bound(0, known))
        remedy = f"--max-escape {good}=RATE certifies a limit, down to {least}."
    return [parts, f"{defects} {remedy}"]


def _of_a_hundred(subject: str, verb: str, events: Mask, promise: Promise | None) -> str:
    here = f"{events.sum():,} of {len(events):,}"
    if promise and promise.certified and standing(events, promise.rate) == "broken":
        return (
            f"The promise is broken on these images: {here} {subject} {verb}, against a limit of "
            f"{100 * promise.rate:g} of 100. They are not like the calibration images."
        )
    if promise and promise.certified:
        limit = f"Of 100 {subject}, at most {100 * promise.rate:g} {verb}, and that is certified."
        return limit + f" Here, {here} do." * bool(len(events))
    if not len(events):
        return f"Nothing here says how many {subject} {verb}."
    found = share_of(events)
    return (
        f"Of 100 {subject}, about {100 * found.value:.0f} {verb} ({here} here), and perhaps "
        f"{100 * found.high:.0f}. That is not certified."
    )


def mean_over_classes(right: Mask, labels: Integers) -> float:
    """Over the classes present, so that a common one cannot hide a failure."""
    return float(np.mean([right[labels == label].mean() for label in np.unique(labels)]))


def is_near_chance(accuracy: float, chance: float) -> bool:
    return accuracy < chance + NEAR_CHANCE * (1 - chance)


def title(promise: str, label: str | None, good: str | None = None) -> str:
    if good and promise in _INSPECTION_TITLES and label in (None, good):
        return _INSPECTION_TITLES[promise]
    return _TITLES[promise] if label is None else f"{label!r}: {_TITLES[promise].lower()}"


def share(events: Mask) -> str:
    return counted(share_of(events) if len(events) else None)


def counted(share: Share | None) -> str:
    return f"{percent(share.value)} ({share.count:,} of {share.of:,})" if share else "n/a"


def percent(share: float) -> str:
    """Never 0% or 100% unless that is exact."""
    if (from_end := min(share, 1 - share)) < 1e-12:
        return f"{share:z.0%}"
    return f"{share:.2%}" if from_end > 5e-5 else f"{min(max(share, 1e-5), 1 - 1e-5):.3%}"


def stated(name: str, promise: Promise | PromiseCheck | None) -> str:
    if promise is None:
        return ""
    limit = f"{'≥' if name.endswith('coverage') else '≤'} {percent(promise.rate)}"
    return limit if promise.certified else "not certified"
