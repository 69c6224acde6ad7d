"""Confidence intervals and verdicts: by the bootstrap for metrics, and exact for shares.

Models share their resamples, so differences are paired.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy.special import betaincinv
from scipy.stats import betabinom, binom

from demur.inference.predictor import Predictor
from demur.tensors import Floats, Mask
from demur.training.evaluation.metrics import Metric, measure
from demur.training.evaluation.results import (
    Comparison,
    Difference,
    Estimate,
    Model,
    PromiseCheck,
    Quality,
    Share,
    Standing,
    Verdict,
)
from demur.training.evaluation.scores import Outcomes, Scores

Key = TypeVar("Key")

RESAMPLES = 500
TAIL = 0.025  # Outside each end of an interval.
MIN_IMAGES = 30  # With fewer, resampling understates the error too much for a verdict.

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
    if images >= MIN_IMAGES and (low > _ROUNDING or high < -_ROUNDING):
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


def share_of(events: Mask) -> Share:
    """With its Clopper–Pearson interval, which stays honest at 0 and at 1."""
    count, of = int(events.sum()), len(events)
    low = betaincinv(count, of - count + 1, TAIL) if count else 0
    high = betaincinv(count + 1, of - count, 1 - TAIL) if count < of else 1
    return Share(value=count / of, low=low, high=high, count=count, of=of)


def check_promises(
    predictor: Predictor, outcomes: Outcomes, independent: bool = True
) -> list[PromiseCheck]:
    """Images that are not `independent` set the thresholds, and so keep any promise."""
    promises = list(predictor.promises.each())
    alike = Counter(name for name, _, _ in promises)
    calibration = predictor.calibration.labelled.label
    checks = []
    for name, label, promise in promises:
        index = None if label is None else predictor.manifest.classes.index(label)
        events = outcomes.events(name, index)
        if name.endswith("coverage"):
            images = len(calibration) if index is None else int(np.sum(calibration == index))
            found = standing(~events, 1 - promise.rate, alike[name], averaged_over=images)
        else:
            found = standing(events, promise.rate, alike[name])
        if not promise.certified and found != "broken":
            found = "not certified"
        elif not independent:
            found = "untested"
        checks.append(
            PromiseCheck(
                name=name,
                label=label,
                rate=promise.rate,
                threshold=promise.threshold if np.isfinite(promise.threshold) else None,
                certified=promise.certified,
                measured=share_of(events) if len(events) else None,
                standing=found,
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
        return "kept" if trials >= max(MIN_IMAGES, round(1 / limit, 9)) else "too few images"
    if averaged_over is None:
        chance = binom.sf(count - 1, trials, limit)
    else:
        size = averaged_over + 1
        chance = betabinom.sf(count - 1, trials, size * limit, size * (1 - limit))
    return "broken" if chance < TAIL / tests else "within sampling error"
