"""Temperature scaling, and the members' temperatures, weights and noise for each image."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn import functional

from demur.tensors import Floats
from demur.training.module.decomposition import mixture_nll

LEAST_WEIGHT = 0.005  # Were either side to vanish, no members could disagree.
KNEES = (1.0, 2.0, 3.0)  # In deviations above the validation mean. Below the first, nothing moves.
CORRUPTED_WEIGHTS = (0.3, 0.1, 0.03, 0.01, 0.0)  # Beside 1 for clean images; tried in this order.
CLEAN_ALLOWANCE = 1.015  # The clean validation NLL may be this many times temperature scaling's.

# The weight has further to move than the temperature, under the same prior.
_WEIGHT_SLOPE_SCALE = 5
_MAX_LOGITS = 1_000_000  # Of one member, in each set that the mixture is fitted on.

LOG_TEMPERATURE = (-5.0, 5.0)

NOISE_KNEE = 1.5  # The OOD score past which the heads draw apart. Familiar images average 1.
NOISE_SLOPE = 1.0  # In logits, for each unit of the score.
MAX_NOISE = 4.0


class Scored(NamedTuple):
    members: Tensor  # (N, M+1, K): logits, the backbone's last.
    shift_scores: Tensor  # (N, S): each larger for a more unusual image.
    labels: Tensor  # (N,)
    ood_score: Tensor  # (N,)


def noise_draws(heads: int, classes: int) -> Tensor:
    """(M+1, K): a fixed draw for each head, in opposite pairs so that no class is favoured."""
    draws = torch.randn(heads // 2, classes, generator=torch.Generator().manual_seed(0))
    draws -= draws.mean(dim=1, keepdim=True)
    draws /= draws.square().mean(dim=0).sqrt()
    return torch.cat([draws, -draws, torch.zeros(heads % 2 + 1, classes)])


class MixtureParameters(NamedTuple):
    log_temperatures: Tensor  # (2,): of the heads and of the backbone, for an ordinary image.
    backbone_weight: Tensor  # (1,): likewise.
    temperature_slopes: Tensor  # (R,): how each ramp raises both temperatures.
    weight_slopes: Tensor  # (R,): how each ramp hands the backbone's weight to the heads.

    @classmethod
    def unpack(cls, point: Tensor) -> "MixtureParameters":
        return cls(point[:2], point[2:3], *point[3:].chunk(2))


class Mixture(nn.Module):
    """(members, shift scores, OOD score) → the members' logits (N, M+1, K) and weights (N, M+1)."""

    centre: Tensor
    spread: Tensor
    point: Tensor
    noise: Tensor

    def __init__(self, validation: Scored, noisy: bool = False) -> None:
        """It starts as published: no temperature, and equal weights for every image.

        If `noisy`, the heads' logits draw apart with distance from the data, as the samples of a
        Gaussian process do.
        """
        super().__init__()
        self.noise_slope = NOISE_SLOPE * noisy
        shift_scores = validation.shift_scores
        self.heads = validation.members.shape[1] - 1
        self.register_buffer("centre", shift_scores.mean(dim=0))
        self.register_buffer(
            "spread", shift_scores.std(dim=0) + 1e-4 * shift_scores.abs().mean(dim=0) + 1e-6
        )
        self.register_buffer("noise", noise_draws(self.heads, validation.members.shape[2]))
        slopes = [0.0] * 2 * len(KNEES) * shift_scores.shape[1]
        self.register_buffer("point", torch.tensor([0, 0, 1 / (self.heads + 1), *slopes]))

    def forward(
        self, members: Tensor, shift_scores: Tensor, ood_score: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.mix(members, shift_scores, ood_score, MixtureParameters.unpack(self.point))

    def mix(
        self,
        members: Tensor,
        shift_scores: Tensor,
        ood_score: Tensor,
        parameters: MixtureParameters,
    ) -> tuple[Tensor, Tensor]:
        deviations = (shift_scores - self.centre) / self.spread
        ramps = (1 + torch.cat([(deviations - knee).relu() for knee in KNEES], dim=1)).log()
        is_backbone = functional.pad(torch.ones(1), (self.heads, 0))
        of_heads, of_backbone = parameters.log_temperatures.chunk(2)
        ordinary = torch.lerp(of_heads, of_backbone, is_backbone)
        temperatures = (
            ordinary + (ramps @ parameters.temperature_slopes[:, None]).clamp(max=3)
        ).exp()
        handed_over = ramps @ (_WEIGHT_SLOPE_SCALE * parameters.weight_slopes[:, None])
        deviation = (self.noise_slope * (ood_score[:, None] - NOISE_KNEE)).clamp(0.0, MAX_NOISE)
        kept = (-handed_over - deviation).exp()
        backbone = LEAST_WEIGHT + (parameters.backbone_weight - LEAST_WEIGHT) * kept
        weights = backbone * is_backbone + (1 - backbone) * (1 - is_backbone) / self.heads
        return members / temperatures[:, :, None] + deviation[:, :, None] * self.noise, weights


def fit_mixture(
    clean: Scored, corrupted: Scored, class_weights: Tensor, temperature: float, noisy: bool = False
) -> tuple[Mixture, float]:
    """As good under corruption as it can be while clean images lose next to nothing.

    `temperature` is the backbone's plain one. Also returns a loss by which to compare modules.
    """
    mixture = Mixture(clean, noisy)
    clean, corrupted = _thinned(clean), _thinned(corrupted)

    def nll(scored: Scored, point: Tensor) -> Tensor:
        logits, weights = mixture.mix(
            scored.members,
            scored.shift_scores,
            scored.ood_score,
            MixtureParameters.unpack(point.float()),
        )
        return mixture_nll(logits, weights, scored.labels, class_weights)

    def loss(weight: float) -> Callable[[Tensor], Tensor]:
        return lambda point: (
            nll(clean, point) + weight * nll(corrupted, point) + _prior(point) / len(clean.labels)
        )

    plain = clean.members[:, -1] / temperature
    allowed = CLEAN_ALLOWANCE * functional.cross_entropy(plain, clean.labels, class_weights)
    slopes = len(mixture.point) - 3
    bounds = [LOG_TEMPERATURE] * 2 + [(LEAST_WEIGHT, 1 - LEAST_WEIGHT)] + [(0.0, 2.0)] * slopes
    for weight in CORRUPTED_WEIGHTS:
        mixture.point = minimise(loss(weight), [0.0, 0.0, 0.5] + [0.0] * slopes, bounds).float()
        if nll(clean, mixture.point) <= allowed:
            break
    return mixture, float(loss(CORRUPTED_WEIGHTS[0])(mixture.point))


def _prior(point: Tensor) -> Tensor:
    """In nats over all the images. Where the evidence is slight, both sides keep a real say."""
    log_temperatures, weight, *slopes = MixtureParameters.unpack(point)
    lopsided = -2 * (weight * (1 - weight)).log().sum()
    return sharpening(log_temperatures) + lopsided + torch.cat(slopes).square().sum()


def _thinned(scored: Scored) -> Scored:
    """To the same images for any number of heads, so that their losses can be compared."""
    rows = 1 + _MAX_LOGITS // scored.members.shape[2]
    return Scored(*(tensor[:rows] for tensor in scored))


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
