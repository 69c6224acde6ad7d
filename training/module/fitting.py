"""Fits the uncertainty head to a backbone's features, on one split or fold by fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from demur.service.core.calibration import Rows
from demur.service.core.errors import DataError
from demur.training.backbones.backbone import Backbone, Copies, FeatureExtractor, Features
from demur.training.data.corruptions import corrupted, handled, outliers
from demur.training.data.samples import Sample
from demur.training.data.splits import MAX_HELD_OUT, Splits, flatten
from demur.training.module.decomposition import mixture_nll
from demur.training.module.head import (
    Calibrator,
    Ensemble,
    FeatureScorers,
    Standardise,
    UncertaintyHead,
    balanced_weights,
    fit_last_layer,
    outputs_of,
)
from demur.training.module.multi_output import Examples, Recipe, train_module
from demur.training.module.ood import (
    COMPONENTS,
    OodComponents,
    fit_corruption_estimator,
    fit_ood_score,
)
from demur.training.module.temperature import Mixture, Scored, fit_mixture, fit_temperature
from demur.training.progress import say

MAX_COPIES = 10_000  # Each costs a pass through the backbone, and more gain little.
MAX_OUTLIERS = 1500


@dataclass(frozen=True)
class Fold:
    train: Features
    handled: Copies  # Of training images, as are the next.
    corrupted: Copies
    validation: Features
    corrupted_validation: Features
    outliers: Features  # Made from validation images.

    def for_tuning(self, learnt_classes_only: bool) -> "Fold":
        """A new last layer cannot name a class that it never met, and no setting mends that."""

        def kept(part: Features) -> Features:
            learnt = torch.isin(part.labels, self.train.labels)
            return (part[learnt] if learnt_classes_only and learnt.any() else part)[:MAX_HELD_OUT]

        clean, damaged = kept(self.validation), kept(self.corrupted_validation)
        return replace(self, validation=clean, corrupted_validation=damaged)


def extract_folds(extract: FeatureExtractor, splits: Splits, corrupt: bool) -> list[Fold]:
    """One for a plain split. With cross-fitting, each part in turn is the validation."""
    if not splits.folds:
        return [_fold(extract, splits.train, splits.validation, corrupt)]
    folds = [flatten(fold) for fold in splits.folds]
    return [
        _fold(extract, splits.train + flatten([f for f in folds if f is not fold]), fold, corrupt)
        for fold in folds
    ]


def _fold(
    extract: FeatureExtractor, train: Sequence[Sample], validation: Sequence[Sample], corrupt: bool
) -> Fold:
    """A part is shuffled, with each class in its share, so its first images are a fair sample."""
    to_corrupt = train[: MAX_COPIES if corrupt else 0]
    to_tune_on = validation[: MAX_HELD_OUT if corrupt else 0]
    to_handle = train[: 1 + min(len(train), MAX_COPIES) // 4]
    return Fold(
        train=extract(train),
        handled=Copies(extract(to_handle), extract(handled(to_handle), "handled")),
        corrupted=Copies(extract(to_corrupt), extract(corrupted(to_corrupt), "corrupted")),
        validation=extract(validation),
        corrupted_validation=extract(corrupted(to_tune_on), "corrupted"),
        outliers=extract(outliers(validation[:MAX_OUTLIERS]), "scrambled"),
    )


@dataclass(frozen=True)
class FittedHead:
    head: UncertaintyHead
    recipe: Recipe
    backbone_temperature: float
    validation: Rows  # One for each object when cross-fitted, since they then calibrate too.


class _Candidate(NamedTuple):
    recipe: Recipe
    ensemble: list[Ensemble]  # One for each fold.
    mixture: Mixture
    temperature: float
    loss: float


def fit_head(
    backbone: Backbone,
    extract: FeatureExtractor,
    splits: Splits,
    recipes: Sequence[Recipe],
    seed: int,
) -> FittedHead:
    """With the recipe that does best on validation. They may differ in heads and width only.

    With folds, each is scored by heads fitted without it, and the first fold's are served.
    """
    torch.manual_seed(seed)
    folds = extract_folds(extract, splits, recipes[0].robust)
    class_weights = torch.ones(len(backbone.classes))
    if backbone.needs_last_layer:
        class_weights = balanced_weights(folds[0].train.labels, len(backbone.classes))
    tuning = [each.for_tuning(backbone.needs_last_layer) for each in folds]
    scorers = [_fit_scorers(each, class_weights, recipes[0], backbone) for each in tuning]

    candidates = [_fit_candidate(tuning, scorers, class_weights, each, seed) for each in recipes]
    best = min(candidates, key=lambda candidate: candidate.loss)
    if len(candidates) > 1:
        say(f"{best.recipe.heads} heads do best on the validation images.")

    members, shift_scores, labels = _score(best.ensemble, [each.validation for each in folds])
    foreign = _score(best.ensemble, [each.outliers for each in folds]).shift_scores
    score = fit_ood_score(shift_scores[:, : len(COMPONENTS)], foreign[:, : len(COMPONENTS)])
    calibrator = Calibrator(best.mixture, score)
    kept = _first_shots(splits) if splits.folds else torch.arange(len(labels))
    return FittedHead(
        UncertaintyHead(best.ensemble[0], calibrator).eval(),
        best.recipe,
        best.temperature,
        Rows.of(outputs_of(calibrator, members[kept], shift_scores[kept]), labels[kept].numpy()),
    )


def _fit_scorers(
    data: Fold, class_weights: Tensor, recipe: Recipe, backbone: Backbone
) -> FeatureScorers:
    train = data.train
    if len(train.labels.unique()) < 2:
        raise DataError("The training images hold one class only. Add images of the others.")
    last_layer = None
    if backbone.needs_last_layer:
        last_layer = fit_last_layer(train, data.validation, class_weights)
    # Early layers notice the slightest recompression, unless they have seen it a good deal.
    handled = data.handled.altered.early
    early = torch.cat([train.early[: 4 * len(handled)], handled])
    ood_components = OodComponents(train.features, train.labels, early)
    copies = [data.handled, data.corrupted]
    return FeatureScorers(
        nn.ReLU() if recipe.rectify else Standardise(train.features),
        last_layer,
        ood_components,
        fit_corruption_estimator(ood_components.early_layers, copies) if recipe.robust else None,
    )


def _fit_candidate(
    folds: list[Fold],
    scorers: list[FeatureScorers],
    class_weights: Tensor,
    recipe: Recipe,
    seed: int,
) -> _Candidate:
    torch.manual_seed(seed)
    ensemble = [
        _fit_ensemble(*pair, class_weights, recipe) for pair in zip(folds, scorers, strict=True)
    ]
    clean = _score(ensemble, [each.validation for each in folds])
    temperature = fit_temperature(clean.members[:, -1], clean.labels)
    if not recipe.robust:
        mixture = Mixture(clean)
        logits, weights = mixture(clean.members, clean.shift_scores)
        loss = float(mixture_nll(logits, weights, clean.labels))
    else:
        corrupted = _score(ensemble, [each.corrupted_validation for each in folds])
        mixture, loss = fit_mixture(clean, corrupted, class_weights, temperature)
    return _Candidate(recipe, ensemble, mixture, temperature, loss)


def _fit_ensemble(
    data: Fold, scorers: FeatureScorers, class_weights: Tensor, recipe: Recipe
) -> Ensemble:
    def examples(*parts: Features) -> Examples:
        part = Features.join(parts)
        logits = scorers.logits(part.features, part.logits)
        return Examples(scorers.prepare(part.features), logits, part.labels)

    train = examples(data.train, data.corrupted.altered)
    validation = examples(data.validation, data.corrupted_validation)
    return Ensemble(scorers, train_module(train, validation, class_weights, recipe))


@torch.no_grad()
def _score(ensemble: Sequence[Ensemble], parts: Sequence[Features]) -> Scored:
    """Each part as the ensemble of its own fold sees it."""
    scored = [(*each(*part.taps), part.labels) for each, part in zip(ensemble, parts, strict=True)]
    return Scored(*map(torch.cat, zip(*scored, strict=True)))


def _first_shots(splits: Splits) -> Tensor:
    sizes = [len(shots) for fold in splits.folds for shots in fold]
    return torch.from_numpy(np.cumsum([0, *sizes[:-1]]))
