"""The out-of-distribution score and its components, and an estimate of corruption."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional

from demur.training.backbones.backbone import Copies

FULL_RANK_UP_TO = 512
LOW_RANK = 256
MAX_ROWS = 20_000_000  # Rows × dimensions from which a covariance is estimated.

COMPONENTS = ["energy", "mahalanobis", "early_layers"]

ENERGY_SHARES = np.linspace(0.3, 0.7, 9)  # Either component alone lets some kind of image through.
EARLY_WEIGHT = 0.5
EARLY_ALLOWANCE = 3.0  # In −log p. Photos of foreign things have early layers like any other's.

UNITS = 64
STEPS = 1500
BATCH = 256


class Gaussians(nn.Module):
    """The distance to the nearest class mean under one shrunk covariance: (N, D) → (N,).

    Past `FULL_RANK_UP_TO` dimensions, the directions after the first `LOW_RANK` share a variance.
    """

    centre: Tensor
    directions: Tensor
    gains: Tensor
    rest: Tensor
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
        rank = len(variances) if len(variances) <= FULL_RANK_UP_TO else LOW_RANK
        rest = variances[rank:].mean().rsqrt() if rank < len(variances) else torch.tensor(0.0)

        self.register_buffer("centre", points.mean(dim=0))
        self.register_buffer("directions", directions[:, :rank].contiguous())
        self.register_buffer("gains", variances[:rank].rsqrt() - rest)
        self.register_buffer("rest", rest)
        self.register_buffer("means", self.whiten(means))

    def forward(self, points: Tensor) -> Tensor:
        white = self.whiten(points)
        to_nearest = (self.means.square().sum(dim=1) - 2 * white @ self.means.T).amin(dim=1)
        return (white.square().sum(dim=1) + to_nearest).clamp(min=0).sqrt()

    def whiten(self, points: Tensor) -> Tensor:
        centred = points - self.centre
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
    """The distance of the early-layer statistics' logs under one Gaussian: (N, E) → (N,)."""

    floor: Tensor
    spread: Tensor

    def __init__(self, early: Tensor) -> None:
        super().__init__()
        # The floor keeps a nearly dead channel from turning a trace of noise into a huge distance.
        self.register_buffer("floor", 0.05 * early.mean(dim=0) + 0.01 * early.mean() + 1e-20)
        self.register_buffer("spread", (early + self.floor).log().std(dim=0).clamp(min=0.01))
        self.gaussian = Gaussians(self._logs(early), torch.zeros(len(early), dtype=torch.long))

    def forward(self, early: Tensor) -> Tensor:
        distance: Tensor = self.gaussian(self._logs(early))
        return distance

    def whiten(self, early: Tensor) -> Tensor:
        return self.gaussian.whiten(self._logs(early))

    def _logs(self, early: Tensor) -> Tensor:
        return (early + self.floor).log() / self.spread


class OodComponents(nn.Module):
    """The components, each in its own unit and larger for a more foreign image: (N, 3)."""

    length_scale: Tensor

    def __init__(self, features: Tensor, labels: Tensor, early: Tensor) -> None:
        super().__init__()
        direction, log_length = _polar(features)
        typical = direction.var(dim=0).mean().sqrt()  # So the length counts as one dimension more.
        self.register_buffer("length_scale", typical / log_length.std().clamp(min=0.01))
        self.by_class = Gaussians(self._placed(features), labels)
        self.early_layers = EarlyLayers(early)

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> Tensor:
        energy = -logits.logsumexp(dim=1)
        mahalanobis = self.by_class(self._placed(features))
        return torch.stack([energy, mahalanobis, self.early_layers(early)], dim=1)

    def _placed(self, features: Tensor) -> Tensor:
        direction, log_length = _polar(features)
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
        excess = (validation - knots[:, -1]).relu()
        mean_excess = excess.sum(dim=0) / (excess > 0).sum(dim=0).clamp(min=1)
        self.register_buffer("knots", knots.contiguous())
        self.register_buffer("widths", knots.diff(dim=1).maximum(least[:, None]))
        self.register_buffer("tail", mean_excess.maximum(10 * least))

    def forward(self, components: Tensor) -> Tensor:
        passed = ((components[:, :, None] - self.knots[:, :-1]) / self.widths).clamp(0, 1)
        return self.step * passed.sum(dim=2) + (components - self.knots[:, -1]).relu() / self.tail


class OodScore(nn.Module):
    """The components (N, 3) → the OOD score (N,), and their −log p-values (N, 3)."""

    weights: Tensor
    allowances: Tensor

    def __init__(self, normaliser: TailNormaliser, energy_share: float) -> None:
        super().__init__()
        self.normaliser = normaliser
        weights = [energy_share, 1 - energy_share, EARLY_WEIGHT]
        self.register_buffer("weights", torch.tensor(weights))
        self.register_buffer("allowances", torch.tensor([0, 0, EARLY_ALLOWANCE]))

    def forward(self, components: Tensor) -> tuple[Tensor, Tensor]:
        log_p = self.normaliser(components)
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


def _polar(features: Tensor) -> tuple[Tensor, Tensor]:
    """Not `functional.normalize`, which exports shape nodes that CUDA hands to the CPU."""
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
