"""Runs images through the served predictor, and keeps a few numbers for each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import entr, logsumexp, softmax

from service.core.arrays import Floats, Integers, Pixels
from service.core.calibration import UNLABELLED
from service.core.images import DecodeRule
from service.core.outputs import Outputs
from service.core.predictor import Predictor
from training.data.samples import Sample, chunks, load_pixels
from training.evaluation.metrics import Grades
from training.evaluation.outcomes import Outcomes
from training.evaluation.results import OURS, Model
from training.progress import track


@dataclass(frozen=True)
class Scores:
    """Every array is (N,), so the memory needed does not grow with the number of classes."""

    grades: dict[Model, Grades]  # Without labels, only their confidence means anything.
    outcomes: Outcomes
    predicted: Integers
    detectors: dict[str, Floats]  # Each is larger for a more foreign image.

    @classmethod
    def of(cls, predictor: Predictor, pixels: Pixels, labels: Integers | None = None) -> Self:
        labels = np.full(len(pixels), UNLABELLED) if labels is None else labels
        manifest, outputs = predictor.manifest, predictor.run(pixels)
        raw = outputs.backbone_logits.astype(np.float64)
        logits: dict[Model, Floats] = {
            "backbone": raw,
            "scaled": raw / manifest.backbone_temperature,
        }
        grades, detectors = {}, {}
        for model, values in logits.items():
            probabilities = softmax(values, axis=1)
            grades[model] = Grades.of(probabilities, labels)
            detectors[f"{model}.entropy"] = entr(probabilities).sum(axis=1)
            detectors[f"{model}.msp"] = _beyond_top(probabilities)
            detectors[f"{model}.energy"] = -logsumexp(values, axis=1)
        grades["demur"] = Grades.of(outputs.probabilities, labels)
        return cls(
            grades=grades,
            outcomes=Outcomes.of(predictor.policy, outputs, labels),
            predicted=outputs.probabilities.argmax(axis=1),
            detectors=detectors | _own_detectors(outputs, manifest.ood_components),
        )

    def __len__(self) -> int:
        return len(self.predicted)


def score(
    predictor: Predictor, batches: Iterable[Pixels], labels: Integers | None = None
) -> Scores:
    parts, done = [], 0
    for pixels in batches:
        known = None if labels is None else labels[done : done + len(pixels)]
        parts.append(Scores.of(predictor, pixels, known))
        done += len(pixels)
    return join(parts)


def decoded(samples: Sequence[Sample], rule: DecodeRule, description: str) -> Iterator[Pixels]:
    for batch in track(chunks(samples, batch_size(rule)), description):
        yield load_pixels(batch, rule)


def batch_size(rule: DecodeRule) -> int:
    return max(1, min(256, 400_000 // (rule.width * rule.height)))


def join(parts: Sequence[Scores]) -> Scores:
    return Scores(**_concatenate([vars(part) for part in parts]))


def _concatenate(parts: Sequence[Any]) -> Any:
    """Arrays, however deep in dataclasses and dictionaries they lie."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, dict):
        return {key: _concatenate([part[key] for part in parts]) for key in first}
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
