"""Runs images through the served predictor, and keeps each one's scores and promised events."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import entr, logsumexp, softmax

from demur.data.samples import Sample, chunks, load_pixels
from demur.images.decoding import DecodeRule
from demur.inference.predictor import DecisionPolicy, Predictor
from demur.promises.evidence import UNLABELLED
from demur.tensors import Floats, Integers, Mask, Outputs, Pixels
from demur.terminal import track
from demur.training.evaluation.metrics import ImageMetrics
from demur.training.evaluation.results import OURS, Model

RARE = 0.4  # A class with less than this much of an even share of the images.

_RARE_SHOWN = 5


@dataclass(frozen=True)
class Outcomes:
    """For each of n images."""

    labels: Integers
    ood: Mask
    deferred: Mask
    predicted: Integers
    covered: Mask

    @classmethod
    def of(cls, policy: DecisionPolicy, outputs: Outputs, labels: Integers) -> "Outcomes":
        events = [
            (answer.ood, answer.defer, label in answer.prediction_set)
            for answer, label in zip(policy.decide(outputs), labels, strict=True)
        ]
        ood, deferred, covered = np.array(events, bool).reshape(-1, 3).T
        return cls(labels, ood, deferred, outputs.probabilities.argmax(axis=1), covered)

    def __getitem__(self, kept: Mask) -> "Outcomes":
        return Outcomes(*(values[kept] for values in vars(self).values()))

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.predicted != self.labels)

    def events(self, promise: str, index: int | None = None) -> Mask:
        """Whether it happened, for each image that the promise is about."""
        known = self.labels != UNLABELLED if index is None else self.labels == index
        others = (self.labels != UNLABELLED) & ~known
        events: dict[str, Mask] = {
            "ood_rate": self.ood,
            "max_defer": self.deferred,
            "max_error": self.wrong[known & ~self.deferred],
            "max_miss": (self.wrong & ~self.deferred)[known],
            "max_escape": ((self.predicted == index) & ~self.deferred)[others],
            "coverage": self.covered[known],
            "class_coverage": self.covered[known],
        }
        return events[promise]

    def rare_classes(self, classes: int) -> list[int]:
        """Those that occur, rarest first."""
        counts = np.bincount(self.labels[self.labels != UNLABELLED], minlength=classes)
        rare = np.flatnonzero((counts > 0) & (counts < RARE * counts.sum() / classes))
        return sorted(rare.tolist(), key=counts.__getitem__)


def rare_class_remarks(predictor: Predictor, outcomes: Outcomes) -> list[str]:
    """A pooled promise can hold while most of a rare class gets through."""
    classes, remarks = predictor.manifest.classes, []
    for index in outcomes.rare_classes(len(classes)):
        missed = outcomes.events("max_miss", index)
        escapes = predictor.promises.max_escape.keys() - {classes[index]}
        if classes[index] not in predictor.promises.max_miss and not escapes:
            remarks.append(
                f"{classes[index]!r} is rare and has no limit of its own: {missed.sum()} of its "
                f"{len(missed)} images ({missed.mean():.0%}) got through under another label. "
                "--max-miss CLASS=RATE sets one."
            )
    return remarks[:_RARE_SHOWN]


@dataclass(frozen=True)
class Scores:
    """Every array is (N,), so the memory needed does not grow with the number of classes."""

    per_image: dict[Model, ImageMetrics]  # Without labels, only their confidence means anything.
    outcomes: Outcomes
    detectors: dict[str, Floats]  # Each is larger for a more foreign image.

    @classmethod
    def of(cls, predictor: Predictor, pixels: Pixels, labels: Integers | None = None) -> Self:
        labels = np.full(len(pixels), UNLABELLED) if labels is None else labels
        return cls.of_outputs(predictor, predictor.run(pixels), labels)

    @classmethod
    def of_outputs(cls, predictor: Predictor, outputs: Outputs, labels: Integers) -> Self:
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
            outcomes=Outcomes.of(predictor.policy, outputs, labels),
            detectors=detectors | _own_detectors(outputs, manifest.ood_components),
        )

    def __len__(self) -> int:
        return len(self.outcomes.labels)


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
