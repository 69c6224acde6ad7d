"""The out-of-distribution score and its components, and an estimate of corruption."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional

from demur.training.backbones.backbone import Copies, Features
from demur.training.module.last_layer import Standardise, fit_foreign_probe

FULL_RANK_UP_TO = 400
LOW_RANK = 256  # At most.
MAX_ROWS = 20_000_000  # Rows × dimensions from which a covariance is estimated.

# Relative Mahalanobis distance and entropy add too little to be further components.
COMPONENTS = ["energy", "mahalanobis", "early_layers", "nearest_neighbour"]
TAUGHT_COMPONENT = "marked_foreign"  # It follows the others, once reviewers have marked some.

# For a new last layer. Early layers see another camera or surface, but seldom another object.
NEW_LAYER_WEIGHTS = (2 / 7, 2 / 7, 1 / 7, 2 / 7)  # From trials that left a class out.

# For a classifier with its own last layer. Energy alone lets noise through, and on ViTs it hurts.
ENERGY_SHARES = np.linspace(0, 0.7, 15)
NEIGHBOUR_SHARE = 1 / 3  # Of what energy leaves to the two distances.
EARLY_WEIGHT = 0.5
EARLY_ALLOWANCE = 3.0  # In −log p. Photos of foreign things have early layers like any other's.

# Most familiar images stay within the allowance, so the threshold for other foreign things stays.
TAUGHT_WEIGHT, TAUGHT_ALLOWANCE = 0.5, 2.0

UNITS = 64
STEPS = 1500
BATCH = 256


class Gaussians(nn.Module):
    """The distance to the nearest class mean under one shrunk covariance: (N, D) → (N,).

    Past `FULL_RANK_UP_TO` dimensions, all but a quarter of the directions share one variance.
    """

    centre: Tensor
    directions: Tensor
    gains: Tensor
    rest: Tensor
    to_means: Tensor
    means: Tensor

    def __init__(self, points: Tensor, labels: Tensor) -> None:
        super().__init__()
        _, labels = labels.unique(return_inverse=True)
        if len(labels) < 2 * (labels.max() + 1):  # Too few to show the spread within a class.
            labels = torch.zeros_like(labels)
        counts = labels.bincount()
        sums = torch.zeros(len(counts), points.shape[1]).index_add(0, labels, points)
        means = sums / counts[:, None]
        stride = max(1, points.numel() // MAX_ROWS)
        variances, directions = _principal_axes(points[::stride] - means[labels[::stride]])
        rank = (
            len(variances)
            if len(variances) <= FULL_RANK_UP_TO
            else min(LOW_RANK, len(variances) // 4)
        )
        rest = variances[rank:].mean().rsqrt() if rank < len(variances) else torch.tensor(0.0)

        self.register_buffer("centre", points.mean(dim=0))
        self.register_buffer("directions", directions[:, :rank].contiguous())
        self.register_buffer("gains", variances[:rank].rsqrt() - rest)
        self.register_buffer("rest", rest)
        self.register_buffer("means", self.whiten(means))
        self.register_buffer("to_means", self._whitened(torch.eye(len(variances))) @ self.means.T)

    def forward(self, points: Tensor) -> Tensor:
        """|whiten(x) − mean|, multiplied out so that it takes one pass over `directions`."""
        centred = points - self.centre
        along = (centred @ self.directions).square() * (self.gains * (self.gains + 2 * self.rest))
        length = along.sum(dim=1) + (centred * self.rest).square().sum(dim=1)
        to_nearest = (self.means.square().sum(dim=1) - 2 * (centred @ self.to_means)).amin(dim=1)
        return (length + to_nearest).clamp(min=0).sqrt()

    def whiten(self, points: Tensor) -> Tensor:
        return self._whitened(points - self.centre)

    def _whitened(self, centred: Tensor) -> Tensor:
        along = centred @ self.directions * self.gains
        if along.shape[1] == centred.shape[1]:
            return along
        return centred * self.rest + along @ self.directions.T


def _principal_axes(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Variances (D,), largest first, and their directions as the columns of (D, D)."""
    covariance, _ = ledoit_wolf(residuals.double().numpy(), assume_centered=True)
    variances, directions = np.linalg.eigh(covariance)
    variances = variances.clip(min=1e-4 * variances.mean() + 1e-10)
    return torch.tensor(variances).flip(0).float(), torch.tensor(directions).flip(1).float()


class EarlyLayers(nn.Module):
    """The distance of the early-layer statistics' logs to the nearest class: (N, E) → (N,)."""

    floor: Tensor
    spread: Tensor

    def __init__(self, early: Tensor, labels: Tensor) -> None:
        super().__init__()
        # The floor keeps a nearly dead channel from turning a trace of noise into a huge distance.
        self.register_buffer("floor", 0.05 * early.mean(dim=0) + 0.01 * early.mean() + 1e-20)
        self.register_buffer("spread", (early + self.floor).log().std(dim=0).clamp(min=0.01))
        self.gaussian = Gaussians(self._logs(early), labels)

    def forward(self, early: Tensor) -> Tensor:
        distance: Tensor = self.gaussian(self._logs(early))
        return distance

    def whiten(self, early: Tensor) -> Tensor:
        return self.gaussian.whiten(self._logs(early))

    def _logs(self, early: Tensor) -> Tensor:
        return (early + self.floor).log() / self.spread


class Bank(NamedTuple):
    """The first B training images, as a search for neighbours sees them."""

    prepare: nn.Module
    directions: Tensor  # (B, l): unit vectors of the prepared features.

    @classmethod
    def of(cls, features: Tensor, rows: int, has_stages: bool) -> "Bank":
        """Stages show textures that the last layer's input has forgotten, but differ in scale."""
        prepare = Standardise(features, each=True) if has_stages else nn.Identity()
        return cls(prepare, polar(prepare(features[:rows]))[0])


class NearestNeighbour(nn.Module):
    """The cosine distance to the nearest training image (Sun et al., 2022): (N, l) → (N,).

    Folds share one `bank`, so that the graph multiplies by it once. Each looks only at the rows
    that are `known` to it.
    """

    bank: Tensor
    offsets: Tensor

    def __init__(self, bank: Bank, known: Tensor) -> None:
        super().__init__()
        self.prepare = bank.prepare
        self.register_buffer("bank", bank.directions)
        self.register_buffer("offsets", torch.where(known[: len(bank.directions)], 1.0, 4.0))

    def forward(self, features: Tensor) -> Tensor:
        return (self.offsets - polar(self.prepare(features))[0] @ self.bank.T).amin(dim=1)


class OodComponents(nn.Module):
    """The components, each in its own unit and larger for a more foreign image: (N, C)."""

    length_scale: Tensor

    def __init__(
        self,
        train: Features,
        handled: Features,
        neighbours: NearestNeighbour,
        penultimate: int | None,
        foreign: Tensor | None = None,
    ) -> None:
        """The features of images that were marked as `foreign` add the `TAUGHT_COMPONENT`."""
        super().__init__()
        self.neighbours, self.penultimate = neighbours, penultimate
        self.taught = None if foreign is None else fit_foreign_probe(train.features, foreign)
        direction, log_length = polar(train.features, penultimate)
        typical = direction.var(dim=0).mean().sqrt()  # So the length counts as one dimension more.
        self.register_buffer("length_scale", typical / log_length.std().clamp(min=0.01))
        self.by_class = Gaussians(self._placed(direction, log_length), train.labels)
        # Early layers notice the slightest recompression, unless they have seen it a good deal.
        both = Features.join([train[: 4 * len(handled)], handled])
        self.early_layers = EarlyLayers(both.early, both.labels)

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> Tensor:
        direction, log_length = polar(features, self.penultimate)
        energy = -logits.logsumexp(dim=1)
        mahalanobis = self.by_class(self._placed(direction, log_length))
        components = [energy, mahalanobis, self.early_layers(early), self.neighbours(features)]
        if self.taught is not None:
            components.append(self.taught(features)[:, 1])
        return torch.stack(components, dim=1)

    def _placed(self, direction: Tensor, log_length: Tensor) -> Tensor:
        return torch.cat([direction, self.length_scale * log_length], dim=1)


class TailNormaliser(nn.Module):
    """Each component's −log p-value among the validation images: (N, C) → (N, C).

    It is piecewise linear between quantiles. An exponential tail follows the last, so that an
    image extreme in one component alone keeps gaining score past the largest value seen.
    """

    KNOTS = 8

    knots: Tensor
    widths: Tensor
    tail: Tensor

    def __init__(self, validation: Tensor) -> None:
        super().__init__()
        images = len(validation)
        self.step = math.log(images / min(25, images / 3)) / self.KNOTS
        survival = torch.exp(-self.step * torch.arange(self.KNOTS + 1))
        knots = validation.quantile(1 - survival, dim=0).T
        least = 0.01 * validation.std(dim=0) + 1e-4 * validation.abs().mean(dim=0) + 1e-12
        # From the median, so that one odd image does not flatten the tail for all others.
        mean_excess = (validation.quantile(1 - survival[-1] / 2, dim=0) - knots[:, -1]) / math.log(
            2
        )
        self.register_buffer("knots", knots.contiguous())
        self.register_buffer("widths", knots.diff(dim=1).maximum(least[:, None]))
        self.register_buffer("tail", mean_excess.maximum(10 * least))

    def forward(self, components: Tensor) -> Tensor:
        passed = ((components[:, :, None] - self.knots[:, :-1]) / self.widths).clamp(0, 1)
        return self.step * passed.sum(dim=2) + (components - self.knots[:, -1]).relu() / self.tail


class OodScore(nn.Module):
    """The shift scores → the OOD score (N,), and its components' −log p-values (N, C)."""

    weights: Tensor
    allowances: Tensor

    def __init__(self, normaliser: TailNormaliser, energy_share: float | None = None) -> None:
        """A new last layer has no `energy_share`."""
        super().__init__()
        self.normaliser = normaliser
        self.names = [*COMPONENTS, TAUGHT_COMPONENT][: len(normaliser.knots)]
        weights, allowance = list(NEW_LAYER_WEIGHTS), 0.0
        if energy_share is not None:
            nearest = (1 - energy_share) * NEIGHBOUR_SHARE
            weights = [energy_share, 1 - energy_share - nearest, EARLY_WEIGHT, nearest]
            allowance = EARLY_ALLOWANCE
        allowances = [0, 0, allowance, 0, TAUGHT_ALLOWANCE]
        self.register_buffer("weights", torch.tensor([*weights, TAUGHT_WEIGHT][: len(self.names)]))
        self.register_buffer("allowances", torch.tensor(allowances[: len(self.names)]))

    def forward(self, shift_scores: Tensor) -> tuple[Tensor, Tensor]:
        log_p = self.normaliser(shift_scores[:, : len(self.names)])
        return ((log_p - self.allowances).relu() * self.weights).sum(dim=1), log_p


def fit_ood_score(familiar: Tensor, outliers: Tensor) -> OodScore:
    """With the share of energy that tells the two sets of components apart best."""
    normaliser, components = TailNormaliser(familiar), torch.cat([familiar, outliers])
    is_outlier = np.arange(len(components)) >= len(familiar)
    from_even = sorted(ENERGY_SHARES.tolist(), key=lambda share: abs(share - 0.5))
    return max(
        (OodScore(normaliser, share) for share in from_even),
        key=lambda score: roc_auc_score(is_outlier, score(components)[0]),
    )


def polar(features: Tensor, width: int | None = None) -> tuple[Tensor, Tensor]:
    """The direction and log length of the first `width` features.

    Not `functional.normalize`, which exports shape nodes that CUDA hands to the CPU.
    """
    features = features[:, :width]
    # A clamp, because the exporter drops the addition of so small a number.
    length = features.square().sum(dim=1, keepdim=True).clamp(min=1e-30).sqrt()
    return features / length, length.log()


class CorruptionEstimator(nn.Module):
    """How far corruption has moved an image's features, read from the early layers.

    Whitened statistics (N, E) → (N,), from 0 for an intact image towards 1.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, UNITS), nn.ReLU(), nn.Linear(UNITS, 1))

    def forward(self, white: Tensor) -> Tensor:
        return self.logits(white).sigmoid()

    def logits(self, white: Tensor) -> Tensor:
        logits: Tensor = self.layers(white / (1 + white.abs()).sqrt())  # Tames the extremes.
        return logits[:, 0]


def fit_corruption_estimator(
    early_layers: EarlyLayers, copies: Sequence[Copies]
) -> CorruptionEstimator:
    """The target is the cosine distance between a copy's centred features and its original's."""
    originals = torch.cat([each.originals.features for each in copies])
    altered = torch.cat([each.altered.features for each in copies])
    centre = originals.mean(dim=0)
    moved = 1 - functional.cosine_similarity(originals - centre, altered - centre, eps=1e-20)
    targets = torch.cat([torch.zeros_like(moved), moved.clamp(0, 1)])
    early = [each.originals.early for each in copies] + [each.altered.early for each in copies]
    inputs = early_layers.whiten(torch.cat(early))

    estimator = CorruptionEstimator(inputs.shape[1])
    optimiser = torch.optim.AdamW(estimator.parameters(), weight_decay=0.1, fused=True)
    steps = min(STEPS, len(inputs) // 4 + 50)  # Few images are soon learnt by heart.
    for step, rows in enumerate(torch.randint(len(inputs), (steps, BATCH))):
        optimiser.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        loss = functional.binary_cross_entropy_with_logits(
            estimator.logits(inputs[rows]), targets[rows]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return estimator.eval().requires_grad_(False)
