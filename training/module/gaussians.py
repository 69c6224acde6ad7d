"""Mahalanobis distances that survive few images, dead features and thousands of dimensions."""

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf
from torch import Tensor, nn

FULL_RANK_UP_TO = 512
LOW_RANK = 256
MAX_ROWS = 20_000_000  # Rows × dimensions from which a covariance is estimated.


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
