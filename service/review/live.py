"""The live error: what the labelled audit images say of the promises of the model in use.

Each promise has a betting test (Podkopaev and Ramdas, 2022), which may be looked at any number of
times. A bet starts at every audit image, as in Shiryaev's change detection, so that a long good
record delays an alarm only by its logarithm.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from prometheus_client.core import GaugeMetricFamily, Metric
from pydantic import BaseModel, Field
from scipy.optimize import brentq
from scipy.special import betaincinv, logsumexp

from demur.errors import UnavailableError
from demur.inference.predictor import Predictor
from demur.promises.rates import DELTA
from demur.service.monitoring.exposition import MAX_NAMED
from demur.tensors import Floats, Integers, Mask

if TYPE_CHECKING:  # The database's driver is loaded only where there is a review.
    from demur.data.labels import AuditImage, LabelStore

STAKES = np.geomspace(0.004, 0.9, 10)[:, None]  # Shares of the wealth that are bet on a failure.
HORIZON = 1000  # Half of the wealth for late starts goes to the first so many audit images.

FRESH_FOR = 2.0  # Seconds.

_EDGE = 1e-9

logger = logging.getLogger(__name__)


def starting_wealth(positions: Integers) -> Floats:
    """What each image adds to the bets: half at the first, and the rest by its place in time."""
    left = HORIZON / (HORIZON + positions) / 2
    return np.asarray(-np.diff(left, prepend=1))


def _log_wealths(failed: Mask, starts: Floats, rate: float) -> Floats:
    """(stakes, n): the present wealth of each bet that failures are more common than `rate`."""
    growth = np.log(1 - STAKES + STAKES * failed / rate)
    return np.asarray(growth[:, ::-1].cumsum(axis=1)[:, ::-1] + np.log(starts / len(STAKES)))


def refutes(failed: Mask, starts: Floats, rate: float, delta: float) -> bool:
    """While failures are no more common than `rate`, this is ever true with a chance of `delta`."""
    return bool(len(failed) and logsumexp(_log_wealths(failed, starts, rate)) > -math.log(delta))


def lower_bound(failed: Mask, starts: Floats, delta: float) -> float:
    """The highest rate that is refuted."""
    if not refutes(failed, starts, _EDGE, delta):
        return 0
    return brentq(
        lambda rate: logsumexp(_log_wealths(failed, starts, rate)) + math.log(delta), _EDGE, 1
    )


def upper_bound(failed: Mask, delta: float) -> float:
    """By one bet on successes, from the first image on."""
    starts = np.where(np.arange(len(failed)) == 0, 1, _EDGE / (1 + len(failed)))
    return 1 - lower_bound(~failed, starts, delta)


class LiveRate(BaseModel, frozen=True):
    labelled: int = Field(description="The audit images that count for this promise.")
    wrong: int = Field(description="Those of them on which it failed.")
    lower: float = Field(description="With `upper`, bounds the rate of failures of late.")
    upper: float
    limit: float = Field(description="The highest rate of failures that the promise allows.")
    violated: bool = Field(description="`lower` is above `limit`.")

    @classmethod
    def of(cls, failed: Mask, positions: Integers, limit: float, delta: float) -> Self:
        starts = starting_wealth(positions)
        lower, upper = lower_bound(failed, starts, delta), upper_bound(failed, DELTA / 2)
        if lower:  # If the failures began late, the images before them say nothing of the present.
            change = logsumexp(_log_wealths(failed, starts, lower), axis=0).argmax()
            upper = max(lower, upper, upper_bound(failed[change:], DELTA / 2))
        return cls(
            labelled=len(failed),
            wrong=failed.sum(),
            lower=lower,
            upper=upper,
            limit=limit,
            violated=lower > limit,
        )


class AuditCounts(BaseModel, frozen=True):
    captured: int
    labelled: int = Field(description="With a class, or as foreign.")
    skipped: int = Field(description="They count for no promise, and may well be the hard ones.")


class Live(BaseModel, frozen=True):
    """Of one model. While all its promises hold, any is ever `violated` with a chance of 5%."""

    audit: AuditCounts
    max_error: LiveRate = Field(description="An accepted answer for a foreign image is wrong.")
    ood_rate: LiveRate
    coverage: LiveRate
    max_miss: dict[str, LiveRate] = {}
    max_escape: dict[str, LiveRate] = {}
    class_coverage: dict[str, LiveRate] = {}

    @classmethod
    def of(cls, predictor: Predictor, judged: Sequence["AuditImage"], captured: int) -> Self:
        labelled = [image for image in judged if image.capture.verdict.state != "skipped"]
        events = AuditEvents(labelled, predictor.manifest.classes)
        tested = [each for each in predictor.promises.each() if each[0] != "max_defer"]
        rates: dict[str, Any] = {}
        for name, label, promise in tested:
            failed, counted = events.of(name, label)
            limit = _allowed_misses(predictor, label, promise.rate) if "coverage" in name else None
            delta = DELTA / 2 / (1 if name == "max_error" else len(tested) - 1)
            rate = LiveRate.of(
                failed[counted], events.positions[counted], limit or promise.rate, delta
            )
            rates[name] = rate if label is None else rates.get(name, {}) | {label: rate}
        skipped = len(judged) - len(labelled)
        audit = AuditCounts(captured=captured, labelled=len(labelled), skipped=skipped)
        return cls(audit=audit, **rates)

    def collect(self) -> Iterator[Metric]:
        """Promises are named as in `demur_promised_rate`."""
        rates = {name: rate for name, rate in self if isinstance(rate, LiveRate)}
        for name, by_class in (("max_miss", self.max_miss), ("max_escape", self.max_escape)):
            worst_first = sorted(by_class.items(), key=lambda item: not item[1].violated)
            rates |= {f"{name}:{label}": rate for label, rate in islice(worst_first, MAX_NAMED)}
        if self.class_coverage:
            rates["class_coverage"] = max(
                self.class_coverage.values(), key=lambda rate: rate.lower - rate.limit
            )
        for name, field, meaning in (
            ("promise_violated", "violated", "1 while labelled audit images refute the promise."),
            ("live_labelled", "labelled", "Labelled audit images that count for the promise."),
            ("live_lower", "lower", "Lower bound of the rate at which the promise fails."),
            ("live_upper", "upper", "Upper bound of the rate at which the promise fails."),
            ("live_limit", "limit", "The highest rate of failures that the promise allows."),
        ):
            family = GaugeMetricFamily(f"demur_{name}", meaning, labels=["promise"])
            for promise, rate in rates.items():
                family.add_metric([promise], float(getattr(rate, field)))
            yield family
        family = GaugeMetricFamily("demur_audit_images", "Of the model in use.", labels=["state"])
        for state, count in self.audit:
            family.add_metric([state], count)
        yield family


class AuditEvents:
    """What happened to each of n labelled audit images."""

    def __init__(self, images: Sequence["AuditImage"], classes: Sequence[str]) -> None:
        labels, known = [image.capture.verdict.label for image in images], set(classes)
        answers = [image.capture.answer for image in images]
        self.positions = np.array([image.position for image in images], int)
        self._labels = np.array(labels, object)
        self._predicted = np.array([answer["label"] for answer in answers], object)
        self._ood = np.array([answer["ood"] for answer in answers], bool)
        self._deferred = np.array([answer["defer"] for answer in answers], bool)
        pairs = zip(labels, answers, strict=True)
        self._covered = np.array([name in answer["prediction_set"] for name, answer in pairs], bool)
        self._familiar = np.array([name in known for name in labels], bool)
        self._familiar &= np.array([image.in_proportion for image in images], bool)

    def of(self, promise: str, label: str | None) -> tuple[Mask, Mask]:
        """On which images it failed, and which images it is about."""
        accepted, wrong = ~self._deferred, self._predicted != self._labels
        members = self._familiar & (self._labels == label)
        events: dict[str, tuple[Mask, Mask]] = {
            "max_error": (wrong, accepted),
            "ood_rate": (self._ood, self._familiar),
            "coverage": (~self._covered, self._familiar),
            "max_miss": (wrong & accepted, members),
            "max_escape": ((self._predicted == label) & accepted, self._familiar & ~members),
            "class_coverage": (~self._covered, members),
        }
        return events[promise]


def _allowed_misses(predictor: Predictor, label: str | None, coverage: float) -> float:
    """Coverage holds on average over calibration sets, so one bundle may miss a little more."""
    labels = predictor.calibration.labelled.label
    images = (
        len(labels) if label is None else np.sum(labels == predictor.manifest.classes.index(label))
    )
    return float(betaincinv((images + 1) * (1 - coverage), (images + 1) * coverage, 1 - DELTA))


class LiveMonitor:
    """Reads the store when asked, so that every worker and replica gives the same figures."""

    def __init__(self, store: "LabelStore") -> None:
        self._store = store
        self._reading = threading.Lock()
        self._last: tuple[str, float, Live | None] = "", 0, None

    def of(self, predictor: Predictor) -> Live | None:
        """None while the store does not answer. It blocks."""
        with self._reading:
            model, expires, live = self._last
            if model != predictor.id or time.monotonic() > expires:
                try:
                    live = Live.of(predictor, *self._store.audit(predictor.id))
                except UnavailableError as error:
                    logger.warning("The live error is unknown. %s", error)
                    live = None
                self._last = predictor.id, time.monotonic() + FRESH_FOR, live
            return live
