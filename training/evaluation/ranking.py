"""Measures of how well a score ranks, for R resamples at once.

scikit-learn would sort again for each resample; the tests check these against it.
"""

from typing import Literal

import numpy as np

from service.core.arrays import Floats, Mask

DetectionMetric = Literal["auroc", "aupr", "fpr95"]


def aurc(confidence: Floats, wrong: Mask, weights: Floats) -> Floats:
    """The mean over images (N,) of the error among those at least as confident. Weights: (R, N)."""
    order = np.argsort(-confidence)
    weights, doubt = weights.take(order, axis=1), -confidence[order]
    reach = doubt.searchsorted(doubt, side="right")
    accepted = _running(weights).take(reach, axis=1)
    errors = _running(weights * wrong[order]).take(reach, axis=1)
    return _mean(errors / accepted.clip(min=1), weights)


class Ranking:
    """Scores of N familiar and P foreign images, sorted once. Foreign is positive, and higher."""

    def __init__(self, familiar: Floats, foreign: Floats) -> None:
        self._familiar_order, self._foreign_order = np.argsort(-familiar), np.argsort(-foreign)
        others, thresholds = -familiar[self._familiar_order], -foreign[self._foreign_order]
        # Each foreign image's score serves in turn as the threshold.
        self._familiar_above = others.searchsorted(thresholds, side="left")
        self._familiar_reached = others.searchsorted(thresholds, side="right")
        self._foreign_reached = thresholds.searchsorted(thresholds, side="right")

    def measure(self, familiar: Floats, foreign: Floats) -> dict[DetectionMetric, Floats]:
        """For weights (R, N) and (R, P).

        AUPR is the average precision, and FPR95 the share of familiar images that are flagged
        once 95% of the foreign ones are.
        """
        weights = foreign.take(self._foreign_order, axis=1)
        passed = _running(familiar.take(self._familiar_order, axis=1))
        untied = passed.take(self._familiar_above, axis=1)
        false = passed.take(self._familiar_reached, axis=1)
        true = _running(weights).take(self._foreign_reached, axis=1)
        enough = (true >= 0.95 * true[:, -1:]).argmax(axis=1)
        return {
            "auroc": 1 - _mean(false + untied, weights) / (2 * passed[:, -1]),
            "aupr": _mean(true / (true + false).clip(min=1), weights),
            "fpr95": false[np.arange(len(false)), enough] / passed[:, -1],
        }


def matched_threshold(scores: Floats, exceeding: int) -> float:
    """The threshold that so many of the scores exceed, or fewer where they tie."""
    return float(np.sort(scores)[-1 - exceeding]) if exceeding < len(scores) else -np.inf


def _running(weights: Floats) -> Floats:
    """(R, N) → (R, N+1): the sum of the first 0, 1, … N columns."""
    return np.cumulative_sum(weights, axis=1, include_initial=True)


def _mean(values: Floats, weights: Floats) -> Floats:
    return np.asarray(np.vecdot(values, weights) / weights.sum(axis=1))
