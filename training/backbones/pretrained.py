"""A model that comes trained, with what its own configuration says about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from torch import Tensor, nn

from service.core.images import DecodeRule


@dataclass(frozen=True)
class Pretrained:
    model: nn.Module | onnx.ModelProto
    rule: DecodeRule
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    namings: list[list[str]] = field(default_factory=list)  # Its classes, in each known spelling.
    is_encoder: bool = False  # Its output is features, and it has no classes.


class FirstOutput(nn.Module):
    """Many networks return their logits inside a tuple or a dictionary."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        output = self.network(images)
        if isinstance(output, Mapping):
            return output["logits"] if "logits" in output else next(iter(output.values()))
        return output[0] if isinstance(output, tuple | list) else output
