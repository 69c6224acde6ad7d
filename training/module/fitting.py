"""Fits the uncertainty head to a backbone's features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from service.core.calibration import Rows
from training.backbones.backbone import Backbone
from training.backbones.features import Extractor, Features
from training.data.splits import Splits, flatten
from training.errors import DataError
from training.module.head import Evidence, Judgement, Standardise, UncertaintyHead, outputs_of
from training.module.last_layer import balanced_weights, fit_last_layer
from training.module.novelty import Novelty, Surprise
from training.module.recipes import Recipe
from training.module.temperatures import equal_mixture, fit_mixture, fit_temperature
from training.module.training import Examples, train_module


@dataclass(frozen=True)
class FittedHead:
    head: UncertaintyHead
    backbone_temperature: float
    validation: Rows  # One for each object when cross-fitted, since they then calibrate too.


def fit_head(
    backbone: Backbone, extract: Extractor, splits: Splits, recipe: Recipe, seed: int
) -> FittedHead:
    """With folds, each is scored by heads fitted without it, and the first fold's are served."""
    torch.manual_seed(seed)
    rounds = _rounds(extract, splits)
    labels = torch.cat([validation.labels for _, validation in rounds])
    class_weights = torch.ones(len(backbone.classes))
    if backbone.needs_last_layer:
        class_weights = balanced_weights(rounds[0][0].labels, len(backbone.classes))

    fits = [
        _fit_evidence(train, validation, class_weights, recipe, backbone.needs_last_layer)
        for train, validation in rounds
    ]
    with torch.no_grad():
        scored = [fit(*validation.taps) for fit, (_, validation) in zip(fits, rounds, strict=True)]
    members, components = map(torch.cat, zip(*scored, strict=True))

    mixture = equal_mixture(recipe.heads)
    if recipe.calibrate:
        mixture = fit_mixture(members, labels, class_weights)
    judgement = Judgement(mixture, Surprise(components))
    kept = _first_shots(splits) if splits.folds else torch.arange(len(labels))
    return FittedHead(
        UncertaintyHead(fits[0], judgement).eval(),
        fit_temperature(members[:, -1], labels),
        Rows.of(outputs_of(judgement, members[kept], components[kept]), labels[kept].numpy()),
    )


def _rounds(extract: Extractor, splits: Splits) -> Sequence[tuple[Features, Features]]:
    """Pairs of training and validation features."""
    train = extract(splits.train)
    if not splits.folds:
        return [(train, extract(splits.validation))]
    folds = [extract(flatten(fold)) for fold in splits.folds]
    return [
        (Features.join([train, *(other for other in folds if other is not fold)]), fold)
        for fold in folds
    ]


def _first_shots(splits: Splits) -> Tensor:
    sizes = [len(shots) for fold in splits.folds for shots in fold]
    return torch.from_numpy(np.cumsum([0, *sizes[:-1]]))


def _fit_evidence(
    train: Features, validation: Features, class_weights: Tensor, recipe: Recipe, relabel: bool
) -> Evidence:
    if len(train.labels.unique()) < 2:
        raise DataError("The training images hold one class only. Add images of the others.")
    prepare = nn.ReLU() if recipe.rectify else Standardise(train.features)
    last_layer = fit_last_layer(train, validation, class_weights) if relabel else None

    def examples(part: Features) -> Examples:
        logits = part.logits if last_layer is None else last_layer(part.features)
        return Examples(prepare(part.features), logits, part.labels)

    module = train_module(examples(train), examples(validation), class_weights, recipe)
    novelty = Novelty(train.features, train.early, train.labels)
    return Evidence(prepare, last_layer, module, novelty)
