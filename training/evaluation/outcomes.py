"""How often each promised event happens on a set of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from service.core.arrays import Integers, Mask
from service.core.calibration import UNLABELLED
from service.core.decisions import Policy
from service.core.outputs import Outputs
from service.core.promises import Promises

RARE = 0.4  # A class with less than this much of an even share of the images.

_RARE_SHOWN = 5
_TITLES = {
    "ood_rate": "Flagged as foreign",
    "max_error": "Wrong, if not deferred",
    "coverage": "True class in the set",
    "max_defer": "Deferred",
    "max_miss": "Accepted as another class",
    "class_coverage": "True class in the set",
}


@dataclass(frozen=True)
class Outcomes:
    """For each of n images."""

    labels: Integers
    ood: Mask
    deferred: Mask
    wrong: Mask
    covered: Mask

    @classmethod
    def of(cls, policy: Policy, outputs: Outputs, labels: Integers) -> "Outcomes":
        answers = [policy.decide(outputs, row) for row in range(len(labels))]
        events = [
            (answer.ood, answer.defer, answer.index != label, label in answer.prediction_set)
            for answer, label in zip(answers, labels, strict=True)
        ]
        return cls(labels, *np.array(events, bool).reshape(-1, 4).T)

    def events(self, promise: str, index: int | None = None) -> Mask:
        """Whether it happened, for each image that the promise is about."""
        known = self.labels != UNLABELLED if index is None else self.labels == index
        events: dict[str, Mask] = {
            "ood_rate": self.ood,
            "max_defer": self.deferred,
            "max_error": self.wrong[known & ~self.deferred],
            "max_miss": (self.wrong & ~self.deferred)[known],
            "coverage": self.covered[known],
            "class_coverage": self.covered[known],
        }
        return events[promise]

    def rare_classes(self, classes: int) -> list[int]:
        """Those that occur, rarest first."""
        counts = np.bincount(self.labels[self.labels != UNLABELLED], minlength=classes)
        rare = np.flatnonzero((counts > 0) & (counts < RARE * counts.sum() / classes))
        return sorted(rare.tolist(), key=counts.__getitem__)


def rare_class_remarks(classes: Sequence[str], promises: Promises, outcomes: Outcomes) -> list[str]:
    """A pooled promise can hold while most of a rare class gets through."""
    remarks = []
    for index in outcomes.rare_classes(len(classes)):
        missed = outcomes.events("max_miss", index)
        if classes[index] not in promises.max_miss:
            remarks.append(
                f"{classes[index]!r} is rare and has no limit of its own: {missed.sum()} of its "
                f"{len(missed)} images ({missed.mean():.0%}) got through under another label. "
                "--max-miss CLASS=RATE sets one."
            )
    return remarks[:_RARE_SHOWN]


def title(promise: str, label: str | None) -> str:
    return _TITLES[promise] if label is None else f"{label!r}: {_TITLES[promise].lower()}"


def share(events: Mask) -> str:
    return f"{events.mean():.2%}" if len(events) else "n/a"
