"""Compares each answer with the calibration images of its predicted class.

Within the class, because a harmless change of class mix moves pooled scores further than a tenth
of foreign traffic does.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Self

import numpy as np

from service.core.arrays import Mask
from service.core.calibration import Rows
from service.core.certification import possible_misses
from service.core.promises import Promises

SCORES = ("total", "mean_kl", "ood_score")
MIN_PEERS = 5  # Classes with fewer calibration images share one group.
_MIX_MEMORY = 50  # Answers over which a class's share of the traffic is judged.


class Comparison(NamedTuple):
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
    def of(cls, rows: Rows, promises: Promises, classes: Sequence[str]) -> Self:
        ood, deferred = flags(rows, promises, classes)
        scores = [np.sort(getattr(rows, name)).tolist() for name in SCORES]
        images = max(1, len(rows))
        return cls(len(rows), scores, float(ood.sum() / images), float(deferred.sum() / images))


def flags(rows: Rows, promises: Promises, classes: Sequence[str]) -> tuple[Mask, Mask]:
    """Which of the images the policy flags as foreign, and which it defers."""
    ood = rows.ood_score > np.float64(promises.ood_rate.threshold)
    unsure = rows.confidence < np.float64(promises.max_error.threshold)
    return ood, ood | unsure | possible_misses(rows, promises.max_miss, classes)


class Baseline:
    def __init__(
        self, rows: Rows, promises: Promises, classes: Sequence[str], random: Random
    ) -> None:
        enough = np.bincount(rows.predicted, minlength=len(classes)) >= MIN_PEERS
        rare = _Peers.of(rows[~enough[rows.predicted]], promises, classes)
        self._peers = [
            _Peers.of(rows[rows.predicted == index], promises, classes) if enough[index] else rare
            for index in range(len(classes))
        ]
        self._images = len(rows)
        self._random = random
        self._latest: deque[_Peers] = deque(maxlen=_MIX_MEMORY)

    def compare(self, predicted: int, scores: Sequence[float]) -> Comparison:
        """`scores` are in the order of SCORES."""
        peers = self._peers[predicted]
        percentiles = tuple(map(self._percentile, peers.sorted_scores, scores))
        return Comparison(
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
