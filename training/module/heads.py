"""The multi-output module of Cogneaux (2024)."""

import math

import torch
from torch import Tensor, nn


class MultiOutputModule(nn.Module):
    """M input heads → one shared layer → M output heads. As published, `width` is K."""

    def __init__(self, features: int, classes: int, heads: int, width: int | None = None) -> None:
        super().__init__()
        width = width or classes
        self.heads, self.classes = heads, classes
        self.inputs = nn.Linear(features, heads * width)
        self.shared = nn.Sequential(
            nn.ReLU(), nn.Linear(heads * width, heads * width), nn.ReLU(), nn.Dropout(0.3)
        )
        self.outputs = nn.Linear(heads * width, heads * classes)
        nn.init.normal_(self.inputs.weight, std=math.sqrt(2 / width))  # Kaiming, fan-out.
        nn.init.zeros_(self.inputs.bias)

    def forward(self, features: Tensor) -> Tensor:
        """One example for all heads, as in inference: (N, l) → (N, M, K)."""
        return self._logits(self.inputs(features))

    def forward_each(self, features: Tensor) -> Tensor:
        """An example for each head, as in training: (N, M, l) → (N, M, K)."""
        weights = self.inputs.weight.unflatten(0, (self.heads, -1))
        encoded = torch.einsum("nml,mwl->nmw", features, weights).flatten(1)
        return self._logits(encoded + self.inputs.bias)

    def _logits(self, encoded: Tensor) -> Tensor:
        logits: Tensor = self.outputs(self.shared(encoded))
        return logits.reshape(-1, self.heads, self.classes)


def module_size(features: int, classes: int, heads: int, width: int) -> int:
    hidden = heads * width
    return hidden * (features + 1) + (hidden + heads * classes) * (hidden + 1)
