"""Temperatures and the backbone's weight, fitted to the validation NLL."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from service.core.arrays import Floats
from training.module.uncertainty import mixture_nll

_LOG_TEMPERATURE = (-5.0, 5.0)
_BACKBONE_WEIGHT = (0.005, 0.995)  # Were either side to vanish, no members could disagree.


class Mixture(NamedTuple):
    """For the M heads, then the backbone: each tensor is (M+1,)."""

    temperatures: Tensor
    weights: Tensor


def equal_mixture(heads: int) -> Mixture:
    return Mixture(torch.ones(heads + 1), torch.full((heads + 1,), 1 / (heads + 1)))


def fit_mixture(logits: Tensor, labels: Tensor, class_weights: Tensor) -> Mixture:
    """A temperature for the heads, one for the backbone, and its weight. Logits: (N, M+1, K)."""
    heads = logits.shape[1] - 1

    def mixture(point: Tensor) -> Mixture:
        temperatures = torch.cat([point[0].expand(heads), point[1:2]]).exp()
        return Mixture(temperatures, torch.cat([((1 - point[2]) / heads).expand(heads), point[2:]]))

    def loss(point: Tensor) -> Tensor:
        temperatures, weights = mixture(point)
        nll = mixture_nll(logits / temperatures[:, None], weights, labels, class_weights.double())
        return nll + _prior(point[:2], len(labels))

    bounds = [_LOG_TEMPERATURE, _LOG_TEMPERATURE, _BACKBONE_WEIGHT]
    return mixture(_minimise(loss, [0.0, 0.0, 0.5], bounds).float())


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Plain temperature scaling (Guo et al., 2017), for logits (N, K)."""

    def loss(point: Tensor) -> Tensor:
        nll = torch.nn.functional.cross_entropy(logits / point.exp(), labels)
        return nll + _prior(point, len(labels))

    return float(_minimise(loss, [0.0], [_LOG_TEMPERATURE]).exp())


def _prior(log_temperatures: Tensor, images: int) -> Tensor:
    """A small validation set with no error would otherwise drive a temperature to zero."""
    return log_temperatures.clamp(max=0).square().sum() * 2 / images


def _minimise(
    loss: Callable[[Tensor], Tensor], start: list[float], bounds: list[tuple[float, float]]
) -> Tensor:
    def value_and_gradient(values: Floats) -> tuple[float, Floats]:
        point = torch.tensor(values, requires_grad=True)
        value = loss(point)
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    result = minimize(value_and_gradient, np.array(start), jac=True, bounds=bounds)
    return torch.from_numpy(result.x)
