"""The features that a head is fitted on: of the data's images, and of altered copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from training.backbones.features import Extractor, Features
from training.data.alterations import corrupted, handled, outliers
from training.data.samples import Sample
from training.data.splits import MAX_HELD_OUT, Splits, flatten

MAX_COPIES = 10_000  # Each costs a pass through the backbone, and more gain little.
MAX_OUTLIERS = 1500


@dataclass(frozen=True)
class Copies:
    """Altered images, row by row beside their originals."""

    originals: Features
    altered: Features


@dataclass(frozen=True)
class Round:
    train: Features
    handled: Copies  # Of training images, as are the next.
    corrupted: Copies
    validation: Features
    corrupted_validation: Features
    outliers: Features  # Made from validation images.

    def for_tuning(self, learnt_classes_only: bool) -> "Round":
        """A new last layer cannot name a class that it never met, and no setting mends that."""

        def kept(part: Features) -> Features:
            learnt = torch.isin(part.labels, self.train.labels)
            return (part[learnt] if learnt_classes_only and learnt.any() else part)[:MAX_HELD_OUT]

        clean, damaged = kept(self.validation), kept(self.corrupted_validation)
        return replace(self, validation=clean, corrupted_validation=damaged)


def extract_rounds(extract: Extractor, splits: Splits, corrupt: bool) -> list[Round]:
    """One round, or one for each fold, in which that fold is the validation."""
    if not splits.folds:
        return [_round(extract, splits.train, splits.validation, corrupt)]
    folds = [flatten(fold) for fold in splits.folds]
    return [
        _round(extract, splits.train + flatten([f for f in folds if f is not fold]), fold, corrupt)
        for fold in folds
    ]


def _round(
    extract: Extractor, train: Sequence[Sample], validation: Sequence[Sample], corrupt: bool
) -> Round:
    """A part is shuffled, with each class in its share, so its first images are a fair sample."""
    to_corrupt = train[: MAX_COPIES if corrupt else 0]
    to_tune_on = validation[: MAX_HELD_OUT if corrupt else 0]
    to_handle = train[: 1 + min(len(train), MAX_COPIES) // 4]
    return Round(
        train=extract(train),
        handled=Copies(extract(to_handle), extract(handled(to_handle), "handled")),
        corrupted=Copies(extract(to_corrupt), extract(corrupted(to_corrupt), "corrupted")),
        validation=extract(validation),
        corrupted_validation=extract(corrupted(to_tune_on), "corrupted"),
        outliers=extract(outliers(validation[:MAX_OUTLIERS]), "scrambled"),
    )
