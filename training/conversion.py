"""`--precision`: converts the backbone before anything is fitted on it, and measures the loss."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from demur.service.core.devices import Precision
from demur.service.core.errors import ExportError
from demur.training.backbones.backbone import Backbone, FeatureExtractor
from demur.training.cache import Cache
from demur.training.data.samples import Sample, chunks, label_indices, load_pixels
from demur.training.data.splits import Splits, flatten
from demur.training.graph.precision import lower
from demur.training.module.last_layer import fit_last_layers, rare_class_weights
from demur.training.progress import say, warn

RANGE_IMAGES = 128
TRIAL_IMAGES = 2000
NOTABLE_LOSS = 0.01


@dataclass(frozen=True)
class PrecisionLoss:
    """The backbone alone, before and after, on the same held-out images."""

    images: int
    fp32_accuracy: float
    accuracy: float
    changed_answers: int


def convert(
    backbone: Backbone, precision: Precision, splits: Splits, cache: Cache
) -> tuple[Backbone, PrecisionLoss | None]:
    if precision == "fp32":
        return backbone, None
    say(f"Converting the backbone to {precision}…")
    train = splits.train + flatten([shots for fold in splits.folds[1:] for shots in fold])
    validation = splits.validation or flatten(splits.folds[0])
    # At random: the classes come in turns, so an even stride can meet only one of them.
    drawn = np.random.default_rng(0).permutation(len(train))[:RANGE_IMAGES]
    parts = chunks([train[position] for position in drawn], min(backbone.fitting_batch, 32))
    batches = [load_pixels(part, backbone.preprocessing.rule) for part in parts]
    graph = lower(backbone.graph, precision, batches)
    converted = replace(backbone, graph=graph, precision=precision)

    trial = (splits.test or validation)[:TRIAL_IMAGES]
    before, after = (
        _answers(each, cache, train[:TRIAL_IMAGES], validation[:TRIAL_IMAGES], trial)
        for each in (backbone, converted)
    )
    labels = torch.from_numpy(label_indices(trial, backbone.classes))
    comparison = PrecisionLoss(
        images=len(trial),
        fp32_accuracy=int((before == labels).sum()) / len(trial),
        accuracy=int((after == labels).sum()) / len(trial),
        changed_answers=int((before != after).sum()),
    )
    check_accuracy_loss(comparison, precision, chance=1 / len(backbone.classes))
    return converted, comparison


def check_accuracy_loss(comparison: PrecisionLoss, precision: Precision, chance: float) -> None:
    """Refuse a backbone that has lost most of its lead over guessing."""
    before, after = comparison.fp32_accuracy, comparison.accuracy
    sentence = (
        f"backbone is {after:.2%} right in {precision} and {before:.2%} in fp32; "
        f"{comparison.changed_answers:,} of {comparison.images:,} held-out answers change."
    )
    if before - after <= NOTABLE_LOSS:
        say(f"The {sentence}")
    elif after - chance >= (before - chance) / 2:
        warn(f"the {sentence} If that loss matters, leave --precision out.")
    else:
        raise ExportError(f"The {sentence} It does not survive {precision}: leave --precision out.")


def _answers(
    backbone: Backbone,
    cache: Cache,
    train: list[Sample],
    validation: list[Sample],
    trial: list[Sample],
) -> Tensor:
    """A backbone that needs a new last layer is given one, fitted at its own precision."""
    extract = FeatureExtractor(backbone, cache)
    found = extract(trial)
    if not backbone.needs_last_layer:
        return found.logits.argmax(dim=1)
    known = extract(train)
    weights = rare_class_weights(known.labels, len(backbone.classes))
    [layer], _ = fit_last_layers([(known, extract(validation))], weights)
    logits: Tensor = layer(found.features)
    return logits.argmax(dim=1)
