"""The members' temperatures and weights, which follow how unusual each image is."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.module.temperatures import LOG_TEMPERATURE, minimise, sharpening
from training.module.uncertainty import mixture_nll

LEAST_WEIGHT = 0.005  # Were either side to vanish, no members could disagree.
KNEES = (1.0, 2.0, 3.0)  # In deviations above the validation mean. Below the first, nothing moves.
CORRUPTED_WEIGHTS = (0.3, 0.1, 0.03, 0.01, 0.0)  # Beside 1 for clean images; tried in this order.
CLEAN_ALLOWANCE = 1.015  # The clean validation NLL may be this many times temperature scaling's.

_YIELD = 5  # The weight has further to move than the temperature, under the same prior.
_MAX_LOGITS = 1_000_000  # Of one member, in each set that the mixture is fitted on.


class Scored(NamedTuple):
    members: Tensor  # (N, M+1, K): logits, the backbone's last.
    signs: Tensor  # (N, S): each larger for a more unusual image.
    labels: Tensor  # (N,)


class Settings(NamedTuple):
    log_temperatures: Tensor  # (2,): of the heads and of the backbone, for an ordinary image.
    backbone_weight: Tensor  # (1,): likewise.
    warming: Tensor  # (R,): how each ramp raises both temperatures.
    yielding: Tensor  # (R,): how each ramp hands the backbone's weight to the heads.

    @classmethod
    def unpack(cls, point: Tensor) -> "Settings":
        return cls(point[:2], point[2:3], *point[3:].chunk(2))


class Mixture(nn.Module):
    """(members, signs) → the members' scaled logits (N, M+1, K) and weights (N, M+1)."""

    centre: Tensor
    spread: Tensor
    point: Tensor

    def __init__(self, validation: Scored) -> None:
        """It starts as published: no temperature, and equal weights for every image."""
        super().__init__()
        signs = validation.signs
        self.heads = validation.members.shape[1] - 1
        self.register_buffer("centre", signs.mean(dim=0))
        self.register_buffer("spread", signs.std(dim=0) + 1e-4 * signs.abs().mean(dim=0) + 1e-6)
        slopes = [0.0] * 2 * len(KNEES) * signs.shape[1]
        self.register_buffer("point", torch.tensor([0, 0, 1 / (self.heads + 1), *slopes]))

    def forward(self, members: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        return self.mix(members, signs, Settings.unpack(self.point))

    def mix(self, members: Tensor, signs: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        deviations = (signs - self.centre) / self.spread
        ramps = (1 + torch.cat([(deviations - knee).relu() for knee in KNEES], dim=1)).log()
        is_backbone = functional.pad(torch.ones(1), (self.heads, 0))
        of_heads, of_backbone = settings.log_temperatures.chunk(2)
        ordinary = torch.lerp(of_heads, of_backbone, is_backbone)
        temperatures = (ordinary + (ramps @ settings.warming[:, None]).clamp(max=3)).exp()
        kept = (ramps @ (-_YIELD * settings.yielding[:, None])).exp()
        backbone = LEAST_WEIGHT + (settings.backbone_weight - LEAST_WEIGHT) * kept
        weights = backbone * is_backbone + (1 - backbone) * (1 - is_backbone) / self.heads
        return members / temperatures[:, :, None], weights


def fit_mixture(
    clean: Scored, corrupted: Scored, class_weights: Tensor, temperature: float
) -> tuple[Mixture, float]:
    """As good under corruption as it can be while clean images lose next to nothing.

    `temperature` is the backbone's plain one. Also returns a loss by which to compare modules.
    """
    mixture = Mixture(clean)
    clean, corrupted = _thinned(clean), _thinned(corrupted)

    def nll(scored: Scored, point: Tensor) -> Tensor:
        logits, weights = mixture.mix(scored.members, scored.signs, Settings.unpack(point.float()))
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
    log_temperatures, weight, *slopes = Settings.unpack(point)
    lopsided = -2 * (weight * (1 - weight)).log().sum()
    return sharpening(log_temperatures) + lopsided + torch.cat(slopes).square().sum()


def _thinned(scored: Scored) -> Scored:
    """To the same images for any number of heads, so that their losses can be compared."""
    rows = 1 + _MAX_LOGITS // scored.members.shape[2]
    return Scored(*(tensor[:rows] for tensor in scored))
