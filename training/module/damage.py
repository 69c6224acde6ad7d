"""Reads from a backbone's early layers how far damage to an image has moved its features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.module.novelty import EarlyLayers
from training.module.rounds import Copies

UNITS = 64
STEPS = 1500
BATCH = 256


class Damage(nn.Module):
    """Whitened early-layer statistics (N, E) → (N,), from 0 for an intact image towards 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, UNITS), nn.ReLU(), nn.Linear(UNITS, 1))

    def forward(self, white: Tensor) -> Tensor:
        return self.logits(white).sigmoid()

    def logits(self, white: Tensor) -> Tensor:
        logits: Tensor = self.layers(white / (1 + white.abs()).sqrt())  # Tames the extremes.
        return logits[:, 0]


def fit_damage(early_layers: EarlyLayers, copies: Sequence[Copies]) -> Damage:
    """The target is the cosine distance between a copy's centred features and its original's."""
    originals = torch.cat([each.originals.features for each in copies])
    altered = torch.cat([each.altered.features for each in copies])
    centre = originals.mean(dim=0)
    moved = 1 - functional.cosine_similarity(originals - centre, altered - centre, eps=1e-20)
    targets = torch.cat([torch.zeros_like(moved), moved.clamp(0, 1)])
    early = [each.originals.early for each in copies] + [each.altered.early for each in copies]
    inputs = early_layers.whiten(torch.cat(early))

    damage = Damage(inputs.shape[1])
    optimiser = torch.optim.AdamW(damage.parameters(), weight_decay=0.1, fused=True)
    steps = min(STEPS, len(inputs) // 4 + 50)  # Few images are soon learnt by heart.
    for step, rows in enumerate(torch.randint(len(inputs), (steps, BATCH))):
        optimiser.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        loss = functional.binary_cross_entropy_with_logits(
            damage.logits(inputs[rows]), targets[rows]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return damage.eval().requires_grad_(False)
