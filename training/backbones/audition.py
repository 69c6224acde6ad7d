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
from training.evaluation.metrics import is_near_chance

REORDERING_GAIN = 0.1  # More accuracy than this from another order shows the order to be wrong.


@dataclass(frozen=True)
class Audition:
    """Accuracies are means over the classes, so that a common class cannot hide a failure."""

    accuracy: float
    chance: float
    nll: float
    best_accuracy: float  # Under the order of classes that suits the outputs best.
    best_order: Integers  # For each output, the class that it seems to be.
    misplaced: int  # Classes that are mostly wrong, and mostly right under that order.

    @classmethod
    def of(cls, trial: Features) -> "Audition":
        labels, classes = trial.labels.numpy(), trial.logits.shape[1]
        shares = np.zeros((classes, classes))  # Of each class (column), by output (row).
        np.add.at(shares, (trial.logits.argmax(dim=1).numpy(), labels), 1)
        shares /= shares.sum(axis=0).clip(min=1)
        present = len(set(labels))
        order = np.arange(classes)
        if len(labels) >= 4 * present:  # With fewer, some order would fit even random outputs.
            order = linear_sum_assignment(shares + 1e-9 * np.eye(classes), maximize=True)[1]
        best = shares[range(classes), order]
        return cls(
            accuracy=shares.trace() / present,
            chance=1 / classes,
            nll=float(functional.cross_entropy(trial.logits, trial.labels)),
            best_accuracy=best.sum() / present,
            best_order=order,
            misplaced=int(np.sum(best - shares.diagonal()[order] > 0.5)),
        )

    @property
    def merit(self) -> tuple[float, float]:
        return round(self.best_accuracy, 6), -self.nll

    def insist(self, classes: Sequence[str], setup: str, order_is_assumed: bool) -> None:
        """`setup` describes the input that the model was given."""
        better = self.best_accuracy - self.accuracy > REORDERING_GAIN
        swapped = order_is_assumed and self.misplaced >= 2
        if (better or swapped) and self.best_accuracy > (1 + self.chance) / 2:
            order = shlex.join(classes[index] for index in self.best_order)
            raise BackboneError(
                f"The model's accuracy is {self.accuracy:.1%}, and would be "
                f"{self.best_accuracy:.1%} with its classes in another order. Give its order with "
                f"--classes; the outputs suggest --classes {order}"
            )
        if is_near_chance(self.accuracy, self.chance):
            raise BackboneError(
                f"The model's accuracy is {self.accuracy:.1%}, near chance ({self.chance:.1%}). "
                "The likely causes:\n"
                f"  - its classes are not in the order {list(classes[:6])}…: give --classes;\n"
                f"  - it expects other input than {setup}: give --size, --mean and --std;\n"
                "  - its weights are not the trained ones: check --weights;\n"
                "  - it was trained on other classes: ask for --new-last-layer."
            )


def audition_images(samples: Sequence[Sample]) -> list[Sample]:
    """As many from each class, taken in turns."""
    by_class = defaultdict(list)
    for sample in samples:
        by_class[sample.label].append(sample)
    each = max(5, min(20, 500 // len(by_class)), 128 // len(by_class))
    columns = [spread(members, each) for members in by_class.values()]
    return list(filter(None, chain(*zip_longest(*columns))))
