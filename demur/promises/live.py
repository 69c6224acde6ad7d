"""The live error: what labelled audit images say of the promises of a bundle.

Each promise has a betting test (Podkopaev and Ramdas, 2022), which may be looked at any number of
times. A bet starts at every audit image, as in Shiryaev's change detection, so that a long good
record delays an alarm only by its logarithm.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field
from scipy.optimize import brentq
from scipy.special import betaincinv, logsumexp

from demur.promises.definitions import Outcomes
from demur.promises.evidence import SKIPPED
from demur.promises.rates import DELTA
from demur.promises.risk_control import Certificate
from demur.tensors import Floats, Integers, Mask

STAKES = np.geomspace(0.004, 0.9, 10)[:, None]  # Shares of the wealth that are bet on a failure.
HORIZON = 1000  # Half of the wealth for late starts goes to the first so many audit images.

_EDGE = 1e-9


def starting_wealth(positions: Integers) -> Floats:
    """What each image adds to the bets: half at the first, and the rest by its place in time."""
    left = HORIZON / (HORIZON + positions) / 2
    return np.asarray(-np.diff(left, prepend=1))


def log_gains(failed: Mask, rate: float) -> Floats:
    """(n,): what has become of a bet, from each image on, that more than `rate` would fail."""
    growth = np.log(1 - STAKES + STAKES * failed / rate)
    gains = growth[:, ::-1].cumsum(axis=1)[:, ::-1]
    return np.asarray(logsumexp(gains, axis=0) - math.log(len(STAKES)))


def _excess(rate: float, failed: Mask, starts: Floats, delta: float) -> float:
    return float(logsumexp(log_gains(failed, rate) + np.log(starts)) + math.log(delta))


def refutes(failed: Mask, starts: Floats, rate: float, delta: float) -> bool:
    """While failures are no more common than `rate`, this is ever true with a chance of `delta`."""
    return len(failed) > 0 and _excess(rate, failed, starts, delta) > 0


def lower_bound(failed: Mask, starts: Floats, delta: float) -> float:
    """The highest rate that is refuted."""
    if not refutes(failed, starts, _EDGE, delta):
        return 0
    return brentq(_excess, _EDGE, 1, (failed, starts, delta))


def upper_bound(failed: Mask, delta: float) -> float:
    """By one bet on successes, from the first image on."""
    starts = np.where(np.arange(len(failed)) == 0, 1, _EDGE / (1 + len(failed)))
    return 1 - lower_bound(~failed, starts, delta)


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

    @classmethod
    def of(cls, failed: Mask, skipped: Mask, positions: Integers, test: LiveTest) -> Self:
        known, starts = failed[~skipped], starting_wealth(positions[~skipped])
        lower, upper = lower_bound(known, starts, test.delta), upper_bound(failed, DELTA / 2)
        if lower:  # If the failures began late, the images before them say nothing of the present.
            change = positions[~skipped][np.argmax(log_gains(known, lower) + np.log(starts))]
            upper = max(lower, upper, upper_bound(failed[positions >= change], DELTA / 2))
        return cls(
            labelled=len(known),
            wrong=known.sum(),
            lower=lower,
            upper=upper,
            limit=test.limit,
            violated=lower > test.limit,
        )


class AuditCounts(BaseModel, frozen=True):
    captured: int
    labelled: int = Field(description="With a class, or as foreign.")
    skipped: int = Field(description="They may be the hard ones, so they raise each `upper`.")


class Live(BaseModel, frozen=True):
    """Of one bundle. While all its promises hold, any is ever `violated` with a chance of 5%."""

    audit: AuditCounts
    max_error: LiveRate | None = Field(
        None, description="An accepted answer for a foreign image is wrong."
    )
    ood_rate: LiveRate
    coverage: LiveRate | None = None
    max_miss: dict[str, LiveRate] = {}
    max_escape: dict[str, LiveRate] = {}
    class_coverage: dict[str, LiveRate] = {}

    @classmethod
    def of(
        cls, certificate: Certificate, judged: Outcomes, fair: Mask, places: Integers, captured: int
    ) -> Self:
        """`judged` are the audit images with a verdict, and `places` their ranks among all."""
        rates: dict[str, Any] = {}
        skipped = judged.label == SKIPPED
        for test in live_tests(certificate):
            index = certificate.terms.index(test.label)
            failed, counts = judged.failures(test.name, index, at_worst=True)
            # A draw that favours the accepted or the deferred is still fair among the accepted.
            counts &= fair | (test.name == "max_error")
            rate = LiveRate.of(failed[counts], skipped[counts], places[counts], test)
            by_class = rates.get(test.name, {}) | {test.label: rate}
            rates[test.name] = rate if test.label is None else by_class
        audit = AuditCounts(captured=captured, labelled=np.sum(~skipped), skipped=skipped.sum())
        return cls(audit=audit, **rates)
