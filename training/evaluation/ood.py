"""How well each score detects out-of-distribution images, the user's and synthetic ones."""

from collections.abc import Callable, Iterator

import numpy as np

from demur.images.decoding import DecodeRule
from demur.promises.standing import share_of
from demur.tensors import Floats, Pixels
from demur.training.evaluation.intervals import difference, estimate, resample
from demur.training.evaluation.metrics import DetectionMetric, Ranking, matched_threshold
from demur.training.evaluation.results import OURS, Detector, ForeignResult, Histogram, Scale
from demur.training.evaluation.scores import Scores

_BINS = 30
_SCALES: dict[Scale, tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]] = {
    "linear": (np.positive, np.positive),
    "log": (lambda scores: np.log(scores.clip(min=1e-10)), np.exp),
    "asinh": (np.arcsinh, np.sinh),
}


def evaluate_ood(
    name: str, familiar: Scores, foreign: Scores, seed: int, built_in: bool = False
) -> ForeignResult:
    rankings = {key: Ranking(x, foreign.detectors[key]) for key, x in familiar.detectors.items()}

    def statistics(*weights: Floats) -> dict[tuple[str, DetectionMetric], Floats]:
        return {
            (key, metric): values
            for key, ranking in rankings.items()
            for metric, values in ranking.measure(*weights).items()
        }

    sizes = [len(familiar), len(foreign)]
    draws = resample(statistics, sizes, seed)
    detectors = {
        key: Detector(
            auroc=estimate(draws[key, "auroc"]),
            aupr=estimate(draws[key, "aupr"]),
            fpr95=estimate(draws[key, "fpr95"]),
            caught=_caught(key, familiar, foreign),
            histogram=histogram(familiar.detectors[key], foreign.detectors[key], _scale(key)),
        )
        for key in familiar.detectors
    }
    baselines = [key for key in detectors if key.startswith(("backbone.", "scaled."))]
    rival = max(baselines, key=lambda key: detectors[key].auroc.value)
    return ForeignResult(
        name=name,
        built_in=built_in,
        flagged=share_of(foreign.outcomes.ood),
        deferred=share_of(foreign.outcomes.deferred),
        detectors=detectors,
        rival=rival,
        difference={
            metric: difference(ours, draws[rival, metric], metric != "fpr95", min(sizes))
            for (key, metric), ours in draws.items()
            if key == OURS
        },
    )


def _caught(key: str, familiar: Scores, foreign: Scores) -> float:
    if key == OURS:
        return float(foreign.outcomes.ood.mean())
    threshold = matched_threshold(familiar.detectors[key], int(familiar.outcomes.ood.sum()))
    return float(np.mean(foreign.detectors[key] > threshold))


def histogram(familiar: Floats, foreign: Floats, scale: Scale) -> Histogram:
    forth, back = _SCALES[scale]
    both = [forth(scores.astype(np.float64)) for scores in (familiar, foreign)]
    ends = [np.quantile(values, [0.005, 0.995]) for values in both]
    edges = np.linspace(np.min(ends) - 1e-6, np.max(ends) + 1e-6, _BINS + 1)
    shares = [np.histogram(x.clip(edges[0], edges[-1]), edges)[0] / len(x) for x in both]
    return Histogram(
        edges=back(edges).tolist(),
        scale=scale,
        familiar=shares[0].tolist(),
        foreign=shares[1].tolist(),
    )


def _scale(key: str) -> Scale:
    """The OOD score has a long tail, and what comes from a softmax crowds towards zero."""
    if key == OURS or key.startswith("component."):
        return "asinh"
    return "linear" if key.endswith(".energy") else "log"


def blank_images(count: int, rule: DecodeRule, random: np.random.Generator) -> Iterator[Pixels]:
    """Greys from black to white and, where the model sees colour, as many random colours."""
    greys = count if rule.channels == 1 else count // 2
    for level in np.linspace(0, 255, greys).round():
        yield np.full(rule.shape, level, np.uint8)
    for colour in random.integers(0, 256, (count - greys, rule.channels)):
        yield np.full(rule.shape, colour, np.uint8)


def noise_images(count: int, rule: DecodeRule, random: np.random.Generator) -> Iterator[Pixels]:
    """Uniform and Gaussian, in turn."""
    for number in range(count):
        if number % 2:
            yield random.normal(128, 64, rule.shape).clip(0, 255).astype(np.uint8)
        else:
            yield random.integers(0, 256, rule.shape, np.uint8)
