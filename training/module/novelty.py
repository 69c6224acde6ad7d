"""The OOD score: three signs of a foreign image, put on one scale."""

import math

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from training.module.gaussians import Gaussians

COMPONENTS = ["energy", "mahalanobis", "early_layers"]

ENERGY_SHARES = np.linspace(0.3, 0.7, 9)  # Either sign alone lets some kind of image through.
EARLY_WEIGHT = 0.5
EARLY_ALLOWANCE = 3.0  # In −log p. Photos of foreign things have early layers like any other's.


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


class Novelty(nn.Module):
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


class Surprise(nn.Module):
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


class Score(nn.Module):
    """The components (N, 3) → the OOD score (N,), and their surprises (N, 3)."""

    weights: Tensor
    allowances: Tensor

    def __init__(self, surprise: Surprise, energy_share: float) -> None:
        super().__init__()
        self.surprise = surprise
        weights = [energy_share, 1 - energy_share, EARLY_WEIGHT]
        self.register_buffer("weights", torch.tensor(weights))
        self.register_buffer("allowances", torch.tensor([0, 0, EARLY_ALLOWANCE]))

    def forward(self, components: Tensor) -> tuple[Tensor, Tensor]:
        surprises = self.surprise(components)
        return ((surprises - self.allowances).relu() * self.weights).sum(dim=1), surprises


def fit_score(familiar: Tensor, outliers: Tensor) -> Score:
    """With the share of energy that tells the two sets of components apart best."""
    surprise, components = Surprise(familiar), torch.cat([familiar, outliers])
    is_outlier = np.arange(len(components)) >= len(familiar)
    from_even = sorted(ENERGY_SHARES.tolist(), key=lambda share: abs(share - 0.5))
    return max(
        (Score(surprise, share) for share in from_even),
        key=lambda score: roc_auc_score(is_outlier, score(components)[0]),
    )


def _polar(features: Tensor) -> tuple[Tensor, Tensor]:
    """Not `functional.normalize`, which exports shape nodes that CUDA hands to the CPU."""
    # A clamp, because the exporter drops the addition of so small a number.
    length = features.square().sum(dim=1, keepdim=True).clamp(min=1e-30).sqrt()
    return features / length, length.log()
