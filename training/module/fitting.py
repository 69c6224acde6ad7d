"""Fits the uncertainty head to a backbone's features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from service.core.calibration import Rows
from training.backbones.backbone import Backbone
from training.backbones.features import Extractor, Features
from training.data.splits import Splits
from training.errors import DataError
from training.module.damage import fit_damage
from training.module.head import (
    Evidence,
    Judgement,
    Senses,
    Standardise,
    UncertaintyHead,
    outputs_of,
)
from training.module.last_layer import balanced_weights, fit_last_layer
from training.module.mixture import Mixture, Scored, fit_mixture
from training.module.novelty import COMPONENTS, Novelty, fit_score
from training.module.recipes import Recipe
from training.module.rounds import Round, extract_rounds
from training.module.temperatures import fit_temperature
from training.module.training import Examples, train_module
from training.module.uncertainty import mixture_nll
from training.progress import say


@dataclass(frozen=True)
class FittedHead:
    head: UncertaintyHead
    recipe: Recipe
    backbone_temperature: float
    validation: Rows  # One for each object when cross-fitted, since they then calibrate too.


class _Candidate(NamedTuple):
    recipe: Recipe
    evidence: list[Evidence]  # One for each round.
    mixture: Mixture
    temperature: float
    loss: float


def fit_head(
    backbone: Backbone, extract: Extractor, splits: Splits, recipes: Sequence[Recipe], seed: int
) -> FittedHead:
    """With the recipe that does best on validation. They may differ in heads and width only.

    With folds, each is scored by heads fitted without it, and the first fold's are served.
    """
    torch.manual_seed(seed)
    rounds = extract_rounds(extract, splits, recipes[0].robust)
    class_weights = torch.ones(len(backbone.classes))
    if backbone.needs_last_layer:
        class_weights = balanced_weights(rounds[0].train.labels, len(backbone.classes))
    tuning = [each.for_tuning(backbone.needs_last_layer) for each in rounds]
    senses = [_fit_senses(each, class_weights, recipes[0], backbone) for each in tuning]

    candidates = [_fit_candidate(tuning, senses, class_weights, each, seed) for each in recipes]
    best = min(candidates, key=lambda candidate: candidate.loss)
    if len(candidates) > 1:
        say(f"{best.recipe.heads} heads do best on the validation images.")

    members, signs, labels = _score(best.evidence, [each.validation for each in rounds])
    foreign = _score(best.evidence, [each.outliers for each in rounds]).signs
    score = fit_score(signs[:, : len(COMPONENTS)], foreign[:, : len(COMPONENTS)])
    judgement = Judgement(best.mixture, score)
    kept = _first_shots(splits) if splits.folds else torch.arange(len(labels))
    return FittedHead(
        UncertaintyHead(best.evidence[0], judgement).eval(),
        best.recipe,
        best.temperature,
        Rows.of(outputs_of(judgement, members[kept], signs[kept]), labels[kept].numpy()),
    )


def _fit_senses(data: Round, class_weights: Tensor, recipe: Recipe, backbone: Backbone) -> Senses:
    train = data.train
    if len(train.labels.unique()) < 2:
        raise DataError("The training images hold one class only. Add images of the others.")
    last_layer = None
    if backbone.needs_last_layer:
        last_layer = fit_last_layer(train, data.validation, class_weights)
    # Early layers notice the slightest recompression, unless they have seen it a good deal.
    handled = data.handled.altered.early
    early = torch.cat([train.early[: 4 * len(handled)], handled])
    novelty = Novelty(train.features, train.labels, early)
    copies = [data.handled, data.corrupted]
    return Senses(
        nn.ReLU() if recipe.rectify else Standardise(train.features),
        last_layer,
        novelty,
        fit_damage(novelty.early_layers, copies) if recipe.robust else None,
    )


def _fit_candidate(
    rounds: list[Round], senses: list[Senses], class_weights: Tensor, recipe: Recipe, seed: int
) -> _Candidate:
    torch.manual_seed(seed)
    evidence = [
        _fit_evidence(*pair, class_weights, recipe) for pair in zip(rounds, senses, strict=True)
    ]
    clean = _score(evidence, [each.validation for each in rounds])
    temperature = fit_temperature(clean.members[:, -1], clean.labels)
    if not recipe.robust:
        mixture = Mixture(clean)
        logits, weights = mixture(clean.members, clean.signs)
        loss = float(mixture_nll(logits, weights, clean.labels))
    else:
        corrupted = _score(evidence, [each.corrupted_validation for each in rounds])
        mixture, loss = fit_mixture(clean, corrupted, class_weights, temperature)
    return _Candidate(recipe, evidence, mixture, temperature, loss)


def _fit_evidence(data: Round, senses: Senses, class_weights: Tensor, recipe: Recipe) -> Evidence:
    def examples(*parts: Features) -> Examples:
        part = Features.join(parts)
        logits = senses.logits(part.features, part.logits)
        return Examples(senses.prepare(part.features), logits, part.labels)

    train = examples(data.train, data.corrupted.altered)
    validation = examples(data.validation, data.corrupted_validation)
    return Evidence(senses, train_module(train, validation, class_weights, recipe))


@torch.no_grad()
def _score(evidence: Sequence[Evidence], parts: Sequence[Features]) -> Scored:
    """Each part as the evidence of its own round sees it."""
    scored = [(*each(*part.taps), part.labels) for each, part in zip(evidence, parts, strict=True)]
    return Scored(*map(torch.cat, zip(*scored, strict=True)))


def _first_shots(splits: Splits) -> Tensor:
    sizes = [len(shots) for fold in splits.folds for shots in fold]
    return torch.from_numpy(np.cumsum([0, *sizes[:-1]]))
