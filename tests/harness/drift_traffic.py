"""Simulates what a service counts, minute by minute, for images that are already scored."""

from collections.abc import Sequence
from random import Random

import numpy as np

from demur.promises.definitions import DecisionRule
from demur.promises.evidence import Rows
from demur.promises.rates import Promises
from demur.service.monitoring.drift import EDGES, SCORES, DriftBaseline
from demur.tensors import Floats, Integers
from tests.harness.drift_rules import Counts

COMPARED = 10_000  # Images that go through the service's own code; longer traffic repeats them.


class SimulatedService:
    def __init__(
        self,
        calibration: Rows,
        promises: Promises,
        classes: Sequence[str],
        random: np.random.Generator,
    ) -> None:
        self.promised = promises.ood_rate.rate
        self._rule = DecisionRule.of(promises, classes)
        self._random = random
        self._baseline = DriftBaseline(calibration, promises, classes, Random(random.random()))

    def receive(self, images: Rows, per_minute: float, minutes: int) -> Counts:
        """Poisson traffic, drawn from `images`."""
        arrivals = self._random.poisson(per_minute, minutes)
        total = int(arrivals.sum())
        compared = max(1, min(total, max(COMPARED, len(images))))
        increments, bins = self._compare(
            images[np.resize(self._random.permutation(len(images)), compared)]
        )
        image = np.concatenate([np.arange(compared), self._random.integers(compared, size=total)])[
            :total
        ]
        minute = np.repeat(np.arange(minutes), arrivals)
        width = len(EDGES) + 1
        histograms = [
            np.bincount(minute * width + row[image], minlength=minutes * width).reshape(-1, width)
            for row in bins
        ]
        return Counts(
            predictions=arrivals.astype(float),
            percentile=np.stack(histograms, axis=1).cumsum(axis=2, dtype=float)[..., :-1],
            **{
                name: np.bincount(minute, values[image], minutes).astype(float)
                for name, values in increments.items()
            },
        )

    def _compare(self, images: Rows) -> tuple[dict[str, Floats], Integers]:
        """What each image adds to each counter, and its (scores, images) histogram bins."""
        scores = np.column_stack([getattr(images, name) for name in SCORES]).tolist()
        comparisons = map(self._baseline.compare, images.predicted.tolist(), scores)
        percentiles, ood_chance, deferral_chance, variance, _ = zip(*comparisons, strict=True)
        ood, deferred = self._rule.flags(images)
        increments = {
            "ood": ood.astype(float),
            "expected_ood": np.array(ood_chance),
            "deferrals": deferred.astype(float),
            "expected_deferrals": np.array(deferral_chance),
            "calibration_variance": np.array(variance),
        }
        return increments, EDGES.searchsorted(np.transpose(percentiles))
