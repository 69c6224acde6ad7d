"""Confidence intervals and verdicts: by the bootstrap for metrics, and exact for shares.

Models share their resamples, so differences are paired.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from demur.promises.standing import MIN_FOR_VERDICT, TAIL, Difference, Estimate, Verdict
from demur.tensors import Floats
from demur.training.evaluation.metrics import Metric, measure
from demur.training.evaluation.results import Comparison, Model, Quality
from demur.training.evaluation.scores import Scores

Key = TypeVar("Key")

RESAMPLES = 500

_ROUNDING = 1e-6  # The graph computes in float32, and the baselines in float64.
_WEIGHTS_AT_ONCE = 500_000

Draws = dict[tuple[Model, Metric], Floats]


def resample(
    statistics: Callable[..., Mapping[Key, Floats]], sizes: Sequence[int], seed: int
) -> dict[Key, Floats]:
    """Each statistic on the images as they are, and then on every resample: (1 + RESAMPLES,).

    `statistics` gets weights (R, size) for each of `sizes`. Equal sizes and seeds get equal ones.
    """
    parts = [statistics(*weights) for weights in _weights(sizes, seed)]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def estimate(draws: Floats) -> Estimate:
    """Of a statistic that cannot be negative."""
    value, low, high = _interval(draws)
    return Estimate(value=value, low=max(low, 0), high=min(high, draws.max()))


def difference(ours: Floats, theirs: Floats, higher_is_better: bool, images: int) -> Difference:
    value, low, high = _interval(ours - theirs)
    verdict: Verdict = "no clear difference"
    if images >= MIN_FOR_VERDICT and (low > _ROUNDING or high < -_ROUNDING):
        verdict = "better" if (value > 0) == higher_is_better else "worse"
    return Difference(value=value, low=low, high=high, verdict=verdict)


def _interval(draws: Floats) -> tuple[float, float, float]:
    """Percentiles, moved to centre on the value: resampling inflates ECE and MCE."""
    low, median, high = np.quantile(draws[1:], [TAIL, 0.5, 1 - TAIL])
    return float(draws[0]), float(draws[0] + (low - median)), float(draws[0] + (high - median))


def _weights(sizes: Sequence[int], seed: int) -> Iterator[list[Floats]]:
    yield [np.ones((1, size)) for size in sizes]
    random = np.random.default_rng(seed)
    step = max(1, _WEIGHTS_AT_ONCE // sum(sizes))
    for done in range(0, RESAMPLES, step):
        yield [_counts(min(step, RESAMPLES - done), size, random) for size in sizes]


def _counts(rows: int, size: int, random: np.random.Generator) -> Floats:
    """(rows, size): how often each image was drawn."""
    drawn = random.integers(size, size=(rows, size)) + size * np.arange(rows)[:, None]
    return np.bincount(drawn.ravel(), minlength=rows * size).reshape(rows, size).astype(np.float64)


def draw_metrics(scores: Scores, seed: int) -> Draws:
    def statistics(weights: Floats) -> Draws:
        return {
            (model, metric): values
            for model, per_image in scores.per_image.items()
            for metric, values in measure(per_image, weights).items()
        }

    return resample(statistics, [len(scores)], seed)


def compare(draws: Draws, images: int) -> Quality:
    return {
        metric: Comparison(
            backbone=estimate(draws["backbone", metric]),
            scaled=estimate(draws["scaled", metric]),
            demur=estimate(ours),
            difference=difference(ours, draws["scaled", metric], metric == "accuracy", images),
        )
        for (model, metric), ours in draws.items()
        if model == "demur"
    }
