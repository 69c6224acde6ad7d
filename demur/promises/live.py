"""The live error: what labelled audit images say of the promises of a bundle.

Each promise has a betting test (Podkopaev and Ramdas, 2022), which may be looked at any number of
times. A bet starts at every audit image, as in Shiryaev's change detection, so that a long good
record delays an alarm only by its logarithm.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, computed_field
from scipy.optimize import brentq
from scipy.special import betaincinv

from demur.promises.definitions import Outcomes, population
from demur.promises.eligibility import MIN_IMAGES
from demur.promises.evidence import SKIPPED
from demur.promises.rates import DELTA
from demur.promises.risk_control import Certificate
from demur.promises.thresholds import fewest_images
from demur.tensors import Floats, Integers, Mask

StopCause = Literal["quota", "disk", "store", "off"]

STAKES = np.geomspace(0.004, 0.9, 10)[:, None]  # Shares of the wealth that are bet on a failure.
HORIZON = 1000  # Half of the wealth for late starts goes to the first so many audit images.

_EDGE = 1e-9
_RAREST = 0.01  # The least share of the traffic that an estimate takes any kind of image to have.
_LOG_KEPT = np.log1p(-STAKES)  # Of the wealth, at an image that does not fail.


def starting_wealth(positions: Integers) -> Floats:
    """What each image adds to the bets: half at the first, and the rest by its place in time."""
    left = HORIZON / (HORIZON + positions) / 2
    return np.asarray(-np.diff(left, prepend=1))


class Bets(NamedTuple):
    """Bets that more than some rate would fail, in g groups that have met as many failures.

    Only a failure's payment depends on that rate, so a long record is summed up just once.
    """

    log_wealth: Floats  # (stakes, g): what the images that did not fail have left of each.
    failures: Integers  # (g,)

    @classmethod
    def from_each(cls, failed: Mask, starts: Floats) -> Self:
        """One bet from each image on. A group ends with a failure, or with the last image."""
        ends = np.append(np.flatnonzero(failed), len(failed))
        group, failures = failed.cumsum() - failed, np.arange(len(ends))[::-1]
        to_end = ends[group] - np.arange(len(failed))
        wealth = np.array(
            [np.bincount(group, starts * np.exp(kept * to_end), len(ends)) for kept in _LOG_KEPT]
        )
        later = len(failed) - ends - failures
        return cls(np.log(wealth.clip(min=1e-300)) + _LOG_KEPT * later, failures)

    @classmethod
    def from_first(cls, failed: Mask) -> Self:
        return cls(_LOG_KEPT * np.sum(~failed), np.array([failed.sum()]))

    def log_gains(self, rate: float) -> Floats:
        """(g,)"""
        gains = self.log_wealth + self.failures * np.log(1 - STAKES + STAKES / rate)
        return np.asarray(np.logaddexp.reduce(gains) - math.log(len(STAKES)))

    def refute(self, rate: float, delta: float) -> bool:
        """While no more than `rate` fail, this is ever true with a chance of `delta`."""
        return self._excess(rate, delta) > 0

    def lower_bound(self, delta: float) -> float:
        """The highest rate that is refuted."""
        return brentq(self._excess, _EDGE, 1, (delta,)) if self.refute(_EDGE, delta) else 0

    def _excess(self, rate: float, delta: float) -> float:
        return float(np.logaddexp.reduce(self.log_gains(rate)) + math.log(delta))


def upper_bound(failed: Mask, delta: float) -> float:
    """By one bet on successes, from the first image on."""
    return 1 - Bets.from_first(~failed).lower_bound(delta)


class LiveTest(NamedTuple):
    name: str
    label: str | None
    limit: float
    delta: float


def live_tests(certificate: Certificate) -> Iterator[LiveTest]:
    """Any `max_error` gets half of δ, and the others share the rest."""
    tested = [each for each in certificate.promises.each() if each[0] != "max_defer"]
    shared = (
        DELTA / 2 / (len(tested) - 1) if certificate.promises.max_error else DELTA / len(tested)
    )
    for name, label, promise in tested:
        limit, delta = promise.rate, DELTA / 2 if name == "max_error" else shared
        if name.endswith("coverage"):  # It holds on average. Half of its δ is for an unlucky draw.
            size = certificate.calibration.images_of(certificate.terms.index(label)) + 1
            delta /= 2
            limit = float(betaincinv(size * (1 - limit), size * limit, 1 - delta))
        yield LiveTest(name, label, limit, delta)


class LiveRate(BaseModel, frozen=True):
    labelled: int = Field(description="The audit images that count for this promise.")
    wrong: int = Field(description="Those of them on which it failed.")
    lower: float = Field(description="With `upper`, bounds the rate of failures of late.")
    upper: float = Field(description="It takes every skipped image that may have failed to have.")
    limit: float = Field(description="The highest rate of failures that the promise allows.")
    violated: bool = Field(description="`lower` is above `limit`.")
    since: datetime | None = Field(description="If it is, about when the failures began.")

    @classmethod
    def of(
        cls, failed: Mask, skipped: Mask, positions: Integers, times: Integers, test: LiveTest
    ) -> Self:
        known = failed[~skipped]
        bets = Bets.from_each(known, starting_wealth(positions[~skipped]))
        lower, upper, since = bets.lower_bound(test.delta), upper_bound(failed, DELTA / 2), None
        # If the failures began late, the images before them say nothing of the present.
        if lower > min(test.limit, known.sum() / max(1, len(known))):
            first = np.flatnonzero(failed & ~skipped)[bets.log_gains(lower)[:-1].argmax()]
            upper, since = max(lower, upper, upper_bound(failed[first:], DELTA / 2)), times[first]
        return cls(
            labelled=len(known),
            wrong=known.sum(),
            lower=lower,
            upper=upper,
            limit=test.limit,
            violated=lower > test.limit,
            since=float(since) if since is not None and lower > test.limit else None,
        )


@dataclass(frozen=True)
class JudgedAudit:
    """One bundle's n audit images that have a verdict, the oldest first."""

    outcomes: Outcomes
    fair: Mask  # Those that are a fair draw.
    positions: Integers  # Their ranks among all its audit images, from 1.
    times: Integers  # When they were captured, in Unix seconds.

    def __getitem__(self, kept: Mask) -> "JudgedAudit":
        return JudgedAudit(*(values[kept] for values in vars(self).values()))

    def rate(self, certificate: Certificate, test: LiveTest) -> LiveRate:
        index = certificate.terms.index(test.label)
        failed, counts = self.outcomes.failures(test.name, index, at_worst=True)
        # A draw that favours the accepted or the deferred is still fair among the accepted.
        counts &= self.fair | (test.name == "max_error")
        skipped = self.outcomes.label[counts] == SKIPPED
        return LiveRate.of(
            failed[counts], skipped, self.positions[counts], self.times[counts], test
        )


class AuditState(BaseModel, frozen=True):
    captured: int = Field(
        description="How many of this bundle's images were captured for the audit, with or "
        "without a verdict."
    )
    labelled: int = Field(description="With a class, or as foreign.")
    skipped: int = Field(description="They may be the hard ones, so they raise each `upper`.")
    waiting_since: datetime | None = Field(
        None, description="If some have no verdict: when the last was given, or the audit began."
    )
    cause: StopCause | None = Field(
        None,
        description="Why it has stopped: the capture `quota` is full, the `disk` or the label "
        "`store` fails, or `--audit-rate` is 0 (`off`).",
    )

    @computed_field(description="New images do not reach it, so the rates may be out of date.")  # type: ignore[prop-decorator]
    @property
    def stopped(self) -> bool:
        return self.cause is not None


class Live(BaseModel, frozen=True):
    """Of one bundle. While all its promises hold, any is ever `violated` with a chance of 5%."""

    audit: AuditState = Field(
        description="How many images the audit has, and whether it still gets images and verdicts."
    )
    max_error: LiveRate | None = Field(
        None, description="An accepted answer for a foreign image is wrong."
    )
    ood_rate: LiveRate = Field(
        description="How often a familiar image, or a good part in inspection, is flagged as `ood`."
    )
    coverage: LiveRate | None = Field(
        None,
        description="How often `prediction_set` lacks the true class: the failures, not the "
        "coverage. Null in inspection.",
    )
    max_miss: dict[str, LiveRate] = Field(
        {},
        description="For each class with such a limit, how often its images are accepted under "
        "another label.",
    )
    max_escape: dict[str, LiveRate] = Field(
        {},
        description="For each class with such a limit, how often other images are accepted as "
        "that class.",
    )
    class_coverage: dict[str, LiveRate] = Field(
        {},
        description="For each class, how often the `prediction_set` of its images lacks it. It is "
        "empty unless that is promised.",
    )

    @classmethod
    def of(cls, certificate: Certificate, judged: JudgedAudit, captured: int) -> Self:
        rates: dict[str, Any] = {}
        for test in live_tests(certificate):
            rate = judged.rate(certificate, test)
            if test.label is None:
                rates[test.name] = rate
            else:
                rates.setdefault(test.name, {})[test.label] = rate
        skipped = judged.outcomes.label == SKIPPED
        audit = AuditState(captured=captured, labelled=np.sum(~skipped), skipped=skipped.sum())
        return cls(audit=audit, **rates)

    def each(self) -> Iterator[tuple[str, str | None, LiveRate]]:
        """Every rate with its promise's name, and its class if it is about one."""
        for name, value in self:
            if isinstance(value, LiveRate):
                yield name, None, value
            elif isinstance(value, dict):
                yield from ((name, label, rate) for label, rate in value.items())


def labels_to_certify(
    certificate: Certificate, judged: JudgedAudit, live: Live, changed: bool = False
) -> int:
    """The fewest further audit labels with which a renewal could certify every limit.

    A broken promise shows that the traffic has changed, and then only the images since count.
    With `changed`, it is taken to change from now on.
    """
    broken = [rate.since.timestamp() for *_, rate in live.each() if rate.since]
    broken += [math.inf] * changed
    today = judged[judged.fair & (judged.times >= max(broken, default=0))].outcomes
    calibrated, more = certificate.rule.outcomes(certificate.calibration.labelled), 0
    for name, label, promise in certificate.promises.each():
        index = certificate.terms.index(label)
        counted = calibrated.failures(name, index).counts
        if name.endswith("coverage"):
            needed = math.ceil(promise.rate / (1 - promise.rate))
        else:
            needed = fewest_images(promise.rate)
        have = population(name, today.label, index, today.inspects).sum()
        share = population(name, calibrated.label, index, today.inspects).mean()
        if name == "max_error":  # Only the answers that are not deferred count for it.
            needed = math.ceil(needed * share / max(counted.mean(), _RAREST))
        elif len(today.label) >= MIN_IMAGES:  # A fit's images seldom have the traffic's mix.
            share = max(have, 1) / len(today.label)
        if not (broken or certificate.terms.obstacle):  # The calibration images still count.
            have += population(name, calibrated.label, index, today.inspects).sum()
            needed = 0 if promise.certified else promise.images_needed or needed
        more = max(more, math.ceil((needed - have) / max(share, _RAREST)))
    return more
