"""Turns the graph's numbers into flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from service.core.arrays import Floats
from service.core.outputs import Outputs
from service.core.promises import Promises

Reason = Literal["ood", "low_confidence", "possible_miss"]


@dataclass(frozen=True)
class Prediction:
    """All that is known about one image. Classes are given by index."""

    index: int
    confidence: float
    probabilities: Floats  # (K,)
    member_probabilities: Floats  # (M, K)
    member_weights: Floats  # (M,)
    prediction_set: list[int]
    total: float
    mean_entropy: float
    mean_kl: float
    variance: float
    ood_score: float
    ood_p_value: float
    reasons: list[Reason]

    @property
    def ood(self) -> bool:
        return "ood" in self.reasons

    @property
    def defer(self) -> bool:
        return bool(self.reasons)


class Policy:
    def __init__(
        self, promises: Promises, calibration_scores: Floats, classes: Sequence[str]
    ) -> None:
        self._promises = promises
        self._scores = np.sort(calibration_scores).astype(np.float64)
        self._watched = {classes.index(name): p.threshold for name, p in promises.max_miss.items()}
        self._set_thresholds = np.full(len(classes), promises.coverage.threshold)
        for index, name in enumerate(classes):
            if own := promises.class_coverage.get(name):
                self._set_thresholds[index] = min(own.threshold, promises.coverage.threshold)

    def decide(self, outputs: Outputs, row: int) -> Prediction:
        probabilities = outputs.probabilities[row]
        index = int(probabilities.argmax())
        confidence = float(probabilities[index])
        score = float(outputs.ood_score[row])
        reasons: list[Reason] = []
        if score > self._promises.ood_rate.threshold:
            reasons.append("ood")
        if confidence < self._promises.max_error.threshold:
            reasons.append("low_confidence")
        if any(k != index and probabilities[k] >= least for k, least in self._watched.items()):
            reasons.append("possible_miss")
        return Prediction(
            index=index,
            confidence=confidence,
            probabilities=probabilities,
            member_probabilities=outputs.member_probabilities[row],
            member_weights=outputs.member_weights[row],
            prediction_set=self._prediction_set(probabilities, confidence),
            total=float(outputs.total[row]),
            mean_entropy=float(outputs.mean_entropy[row]),
            mean_kl=float(outputs.mean_kl[row]),
            variance=float(outputs.variance[row]),
            ood_score=score,
            ood_p_value=self._p_value(score),
            reasons=reasons,
        )

    def _prediction_set(self, probabilities: Floats, confidence: float) -> list[int]:
        kept = np.flatnonzero(probabilities >= np.minimum(self._set_thresholds, confidence))
        return sorted(kept.tolist(), key=lambda index: -probabilities[index])

    def _p_value(self, score: float) -> float:
        n = len(self._scores)
        at_least_as_foreign = n - int(self._scores.searchsorted(score, side="left"))
        return (1 + at_least_as_foreign) / (n + 1)
