"""The OOD score: three signs of a foreign image, put on one scale."""

import math

import torch
from torch import Tensor, nn

from training.module.gaussians import Gaussians

COMPONENTS = ["energy", "mahalanobis", "early_layers"]


class Novelty(nn.Module):
    """The components, each in its own unit and larger for a more foreign image: (N, 3)."""

    floor: Tensor
    spread: Tensor

    def __init__(self, features: Tensor, early: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.by_class = Gaussians(_unit_length(features), labels)
        # The floor keeps a nearly dead channel from turning a trace of noise into a huge distance.
        self.register_buffer("floor", 0.05 * early.mean(dim=0) + 0.01 * early.mean() + 1e-20)
        logs = (early + self.floor).log()
        self.register_buffer("spread", logs.std(dim=0).clamp(min=0.01))
        self.of_early = Gaussians(logs / self.spread, torch.zeros_like(labels))

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> Tensor:
        energy = -logits.logsumexp(dim=1)
        mahalanobis = self.by_class(_unit_length(features))
        early_layers = self.of_early((early + self.floor).log() / self.spread)
        return torch.stack([energy, mahalanobis, early_layers], dim=1)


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


def _unit_length(features: Tensor) -> Tensor:
    """Not `functional.normalize`, which exports shape nodes that CUDA hands to the CPU."""
    return features / (features.square().sum(dim=1, keepdim=True) + 1e-30).sqrt()
