"""Drift: how far recent answers are from the calibration images, and how far chance would go.

An answer is ranked within its predicted class, because a harmless change of class mix moves pooled
scores further than a tenth of foreign traffic does.
"""

import time
import zlib
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from threading import Lock
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demur.inference.predictor import Prediction
from demur.promises.definitions import DecisionRule
from demur.promises.evidence import Rows
from demur.promises.rates import Promises
from demur.service.monitoring.sharing import SharedFiles, SharedMemory
from demur.tensors import Floats

EDGES = np.arange(1, 20) / 20  # Of the percentile histograms.
NOISE_SCALE = 1.63  # Kolmogorov's critical value at 1%.

SCORES = ("total", "mean_kl", "ood_score")
MIN_PEERS = 5  # Classes with fewer calibration images share one group.
_MIX_MEMORY = 50  # Answers over which a class's share of the traffic is judged.

MAX_ANSWERS = 1000
MAX_AGE_SECONDS = 6 * 3600

Records = NDArray[Any]

_RECORD = np.dtype(
    [
        ("percentiles", "f8", len(SCORES)),
        ("variance", "f8"),
        ("ood_chance", "f8"),
        ("ood", "f8"),
        ("confidence", "f8"),
        ("model", "u8"),
        ("time", "f8"),  # Written last; zero in an empty slot.
    ]
)


def cumulative_counts(percentiles: Floats) -> Floats:
    """(N, ...) → (..., edges): how many percentiles are at or below each edge."""
    return np.asarray((percentiles[..., None] <= EDGES).sum(axis=0), np.float64)


def distance(shares: Floats) -> Floats:
    """(..., edges) → (...): the largest gap between cumulative shares and the diagonal."""
    return np.asarray(np.abs(shares - EDGES).max(axis=-1))


def noise_floor(variance: ArrayLike, answers: ArrayLike) -> Floats:
    """The distance that chance seldom passes. `variance` is 1 / the calibration images."""
    return np.asarray(NOISE_SCALE * np.sqrt(np.add(variance, np.divide(1, answers))))


def rate_limit(expected: ArrayLike, margin: ArrayLike) -> Floats:
    """The share that lies `margin` above `expected` on the scale arcsin √share.

    On that scale every share is as noisy as a distance is, so one noise floor serves both.
    """
    angle = np.arcsin(np.sqrt(expected)) + margin
    return np.asarray(np.sin(np.minimum(angle, np.pi / 2)) ** 2)


class DriftComparison(NamedTuple):
    """The chances and the variance can be added up over answers, workers and replicas."""

    percentiles: tuple[float, ...]  # One for each of SCORES; uniform without drift.
    ood_chance: float
    deferral_chance: float
    variance: float  # Its mean over answers is 1 / the calibration images that they rest on.
    peers: int


@dataclass(frozen=True, eq=False)
class _Peers:
    """The calibration images that an answer is ranked among."""

    count: int
    sorted_scores: list[list[float]]
    ood_share: float
    deferral_share: float

    @classmethod
    def of(cls, rows: Rows, rule: DecisionRule) -> Self:
        ood, deferred = rule.flags(rows)
        scores = [np.sort(getattr(rows, name)).tolist() for name in SCORES]
        images = max(1, len(rows))
        return cls(len(rows), scores, float(ood.sum() / images), float(deferred.sum() / images))


class DriftBaseline:
    """Compares each answer with the calibration images of its predicted class."""

    def __init__(
        self, rows: Rows, promises: Promises, classes: Sequence[str], random: Random
    ) -> None:
        rule = DecisionRule.of(promises, classes)
        enough = np.bincount(rows.predicted, minlength=len(classes)) >= MIN_PEERS
        rare = _Peers.of(rows[~enough[rows.predicted]], rule)
        self._peers = [
            _Peers.of(rows[rows.predicted == index], rule) if enough[index] else rare
            for index in range(len(classes))
        ]
        self._images = len(rows)
        self._random = random
        self._latest: deque[_Peers] = deque(maxlen=_MIX_MEMORY)

    def compare(self, predicted: int, scores: Sequence[float]) -> DriftComparison:
        """`scores` are in the order of SCORES."""
        peers = self._peers[predicted]
        percentiles = tuple(map(self._percentile, peers.sorted_scores, scores))
        return DriftComparison(
            percentiles, peers.ood_share, peers.deferral_share, self._variance(peers), peers.count
        )

    def _percentile(self, peers: list[float], score: float) -> float:
        """Ties, and the place between two neighbours, are drawn, so any n gives a uniform."""
        below = bisect_left(peers, score)
        tied = bisect_right(peers, score, below) - below
        return (below + self._random.random() * (tied + 1)) / (len(peers) + 1)

    def _variance(self, peers: _Peers) -> float:
        """wᵢ/nᵢ, for a class with nᵢ images and the share wᵢ of the traffic.

        Its mean is Σ wᵢ²/nᵢ: 1/n at the calibration's own mix, and 1/nᵢ when one class is all.
        """
        share = self._latest.count(peers) / len(self._latest) if self._latest else 1
        self._latest.append(peers)
        return max(share / max(1, peers.count), 1 / self._images)


class RecentAnswers:
    """The latest answers of all workers, for the gauges that need no Prometheus.

    Each worker writes a ring of its own, in a mapped file when there are several, and a scrape
    merges them. So no answer waits, and a killed worker's answers count while they are recent.
    """

    def __init__(self, shared: SharedFiles | None, key: str = "") -> None:
        """`key` tells the models of one service apart."""
        self._shared, self._key, self._suffix = shared, key, f".{zlib.crc32(key.encode())}.window"
        self._memory = SharedMemory(shared, self._suffix, MAX_ANSWERS * _RECORD.itemsize)
        self._ring: Records = np.frombuffer(self._memory.view, _RECORD)
        self._publishing = Lock()
        self._model = 0
        self._added = 0
        self.publish()

    def publish(self) -> None:
        with self._publishing:
            if self._memory.publish():
                self._ring = np.frombuffer(self._memory.view, _RECORD)

    def restart(self, model: str) -> None:
        """A reload also empties the rings that dead workers left. A worker's start does not."""
        self._ring["time"] = 0
        if self._model and self._shared:
            for path in self._shared.ending_in(self._suffix):
                with suppress(OSError, ValueError):  # It has gone, or has yet to get its size.
                    np.memmap(path, _RECORD, "r+")["time"] = 0
        self._model = zlib.crc32(f"{self._key}/{model}".encode())

    def add(self, prediction: Prediction, comparison: DriftComparison) -> None:
        self._ring[self._added % MAX_ANSWERS] = (
            comparison.percentiles,
            comparison.variance,
            comparison.ood_chance,
            prediction.ood,
            prediction.confidence,
            self._model,
            time.time(),
        )
        self._added += 1

    def records(self) -> Records:
        """Every worker's ring, empty slots and all."""
        others = self._memory.of_others().values()
        return np.concatenate(
            [self._ring, *(np.frombuffer(ring, _RECORD, MAX_ANSWERS) for ring in others)]
        )

    def latest(self, records: Records) -> Records:
        """The recent answers of this worker's model, whichever worker gave them."""
        recent = records["time"] > time.time() - MAX_AGE_SECONDS
        return newest(records[recent & (records["model"] == self._model)])


def no_records() -> Records:
    return np.zeros(0, _RECORD)


def newest(records: Records) -> Records:
    return np.sort(records, order="time")[-MAX_ANSWERS:]


def newest_of_each_model(records: Records) -> Records:
    records = records[records["time"] > time.time() - MAX_AGE_SECONDS]
    each = (newest(records[records["model"] == model]) for model in np.unique(records["model"]))
    return np.concatenate([no_records(), *each])
