"""Plain temperature scaling, and the optimiser that the mixture shares with it."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from service.core.arrays import Floats

LOG_TEMPERATURE = (-5.0, 5.0)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Guo et al., 2017, for logits (N, K)."""

    def loss(point: Tensor) -> Tensor:
        nll = torch.nn.functional.cross_entropy(logits / point.exp(), labels)
        return nll + sharpening(point) / len(labels)

    return float(minimise(loss, [0.0], [LOG_TEMPERATURE]).exp())


def sharpening(log_temperatures: Tensor) -> Tensor:
    """A prior: a small validation set with no error would drive a temperature to zero."""
    return 2 * log_temperatures.clamp(max=0).square().sum()


def minimise(
    loss: Callable[[Tensor], Tensor], start: list[float], bounds: list[tuple[float, float]]
) -> Tensor:
    def value_and_gradient(values: Floats) -> tuple[float, Floats]:
        point = torch.tensor(values, requires_grad=True)
        value = loss(point)
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    result = minimize(value_and_gradient, np.array(start), jac=True, bounds=bounds, tol=1e-7)
    return torch.from_numpy(result.x)
