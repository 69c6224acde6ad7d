"""Runs images through the served predictor, and keeps each one's scores and promised events."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import entr, logsumexp, softmax

from demur.bundle.folder import Manifest
from demur.inference.predictor import Predictor
from demur.promises.definitions import DecisionRule, Outcomes
from demur.promises.evidence import FOREIGN, Rows
from demur.tensors import Floats, Integers, Outputs, Pixels
from demur.training.evaluation.metrics import ImageMetrics
from demur.training.evaluation.results import OURS, Model


class FirstFold(NamedTuple):
    """The served thresholds on one fold's head, to which the first so many images are new."""

    manifest: Manifest
    rule: DecisionRule
    run: Callable[[Pixels], Outputs]
    images: int


Scorer = Predictor | FirstFold


@dataclass(frozen=True)
class Scores:
    """Every array is (N,), so the memory needed does not grow with the number of classes."""

    per_image: dict[Model, ImageMetrics]  # Without labels, only their confidence means anything.
    outcomes: Outcomes
    detectors: dict[str, Floats]  # Each is larger for a more foreign image.

    @classmethod
    def of(cls, predictor: Scorer, pixels: Pixels, labels: Integers | None = None) -> Self:
        labels = np.full(len(pixels), FOREIGN) if labels is None else labels
        return cls.of_outputs(predictor, predictor.run(pixels), labels)

    @classmethod
    def of_outputs(cls, predictor: Scorer, outputs: Outputs, labels: Integers) -> Self:
        manifest = predictor.manifest
        raw = outputs.backbone_logits.astype(np.float64)
        logits: dict[Model, Floats] = {
            "backbone": raw,
            "scaled": raw / manifest.backbone_temperature,
        }
        per_image, detectors = {}, {}
        for model, values in logits.items():
            probabilities = softmax(values, axis=1)
            per_image[model] = ImageMetrics.of(probabilities, labels)
            detectors[f"{model}.entropy"] = entr(probabilities).sum(axis=1)
            detectors[f"{model}.msp"] = _beyond_top(probabilities)
            detectors[f"{model}.energy"] = -logsumexp(values, axis=1)
        per_image["demur"] = ImageMetrics.of(outputs.probabilities, labels)
        return cls(
            per_image=per_image,
            outcomes=predictor.rule.outcomes(Rows.of(outputs, labels)),
            detectors=detectors | _own_detectors(outputs, manifest.ood_components),
        )

    def __len__(self) -> int:
        return len(self.outcomes.label)


def score(predictor: Scorer, batches: Iterable[Pixels], labels: Integers | None = None) -> Scores:
    parts, done = [], 0
    for pixels in batches:
        known = None if labels is None else labels[done : done + len(pixels)]
        parts.append(Scores.of(predictor, pixels, known))
        done += len(pixels)
    return join(parts)


def join(parts: Sequence[Scores]) -> Scores:
    return Scores(**_concatenate([vars(part) for part in parts]))


def _concatenate(parts: Sequence[Any]) -> Any:
    """Arrays, however deep in dataclasses and dictionaries they lie."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, dict):
        return {key: _concatenate([part[key] for part in parts]) for key in first}
    if isinstance(first, bool):
        return first
    return type(first)(**_concatenate([vars(part) for part in parts]))


def _own_detectors(outputs: Outputs, components: Sequence[str]) -> dict[str, Floats]:
    return {
        "demur.entropy": outputs.total,
        "demur.msp": _beyond_top(outputs.probabilities),
        "demur.mean_entropy": outputs.mean_entropy,
        "demur.mean_kl": outputs.mean_kl,
        **{f"component.{name}": outputs.ood_components[:, i] for i, name in enumerate(components)},
        OURS: outputs.ood_score,
    }


def _beyond_top(probabilities: Floats) -> Floats:
    """1 − the maximum softmax probability, summed from the rest so that it never rounds to 0."""
    rest = probabilities.astype(np.float64)
    rest[np.arange(len(rest)), rest.argmax(axis=1)] = 0
    return np.asarray(rest.sum(axis=1))
