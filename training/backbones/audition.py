"""Tries a given model on a few images, before any long work rests on it."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from service.core.arrays import Integers
from training.backbones.features import Features
from training.data.samples import Sample, spread
from training.errors import BackboneError

NEAR_CHANCE = 0.15  # Of the way from chance to perfection.
REORDERING_GAIN = 0.1  # More accuracy than this from another order shows the order to be wrong.


@dataclass(frozen=True)
class Audition:
    """Accuracies are means over the classes, so that a common class cannot hide a failure."""

    accuracy: float
    chance: float
    nll: float
    best_accuracy: float  # Under the order of classes that suits the outputs best.
    best_order: Integers  # For each output, the class that it seems to be.

    @classmethod
    def of(cls, trial: Features) -> "Audition":
        labels, classes = trial.labels.numpy(), trial.logits.shape[1]
        confusion = np.zeros((classes, classes))
        np.add.at(confusion, (trial.logits.argmax(dim=1).numpy(), labels), 1)
        present = len(set(labels))
        confusion /= confusion.sum(axis=0).clip(min=1) * present
        order = np.arange(classes)
        if len(labels) >= 5 * present:  # With fewer, some order would fit even random outputs.
            order = linear_sum_assignment(confusion + 1e-9 * np.eye(classes), maximize=True)[1]
        nll = float(functional.cross_entropy(trial.logits, trial.labels))
        return cls(
            confusion.trace(), 1 / classes, nll, confusion[range(classes), order].sum(), order
        )

    @property
    def merit(self) -> tuple[float, float]:
        return round(self.best_accuracy, 6), -self.nll

    def insist(self, classes: Sequence[str], setup: str) -> None:
        """`setup` describes the input that the model was given."""
        gain = self.best_accuracy - self.accuracy
        if gain > REORDERING_GAIN and self.best_accuracy > (1 + self.chance) / 2:
            order = shlex.join(classes[index] for index in self.best_order)
            raise BackboneError(
                f"The model's accuracy is {self.accuracy:.0%}, and would be "
                f"{self.best_accuracy:.0%} with its classes in another order. If that order is "
                f"right, add: --classes {order}"
            )
        if self.accuracy < self.chance + NEAR_CHANCE * (1 - self.chance):
            raise BackboneError(
                f"The model's accuracy is {self.accuracy:.1%}, near chance ({self.chance:.1%}). "
                "The likely causes:\n"
                f"  - its classes are not in the order {list(classes[:6])}…: give --classes;\n"
                f"  - it expects other input than {setup}: give --size, --mean and --std;\n"
                "  - its weights are not the trained ones: check --weights;\n"
                "  - it was trained on other classes: ask for --new-last-layer."
            )


def audition_images(samples: Sequence[Sample]) -> list[Sample]:
    """As many from each class."""
    by_class = defaultdict(list)
    for sample in samples:
        by_class[sample.label].append(sample)
    count = min(max(128, 20 * len(by_class)), 500) if len(by_class) <= 100 else 128
    columns = [spread(members, -(-count // len(by_class))) for members in by_class.values()]
    return spread(list(filter(None, chain(*zip_longest(*columns)))), count)
