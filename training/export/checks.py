"""Holds every exported graph to what torch computes."""

from collections.abc import Mapping

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from service.core.arrays import Floats, Integers, Pixels
from service.core.engine import Engine
from training.errors import ExportError
from training.export.graphs import Runner

MAX_BATCH = 32
TOLERANCE = 2e-3


def check_classifier(graph: onnx.ModelProto, network: nn.Module, images: Tensor) -> None:
    with torch.no_grad():
        expected = torch.cat([network(batch) for batch in images.split(4)]).numpy()
    run = Runner(graph)
    for rows in _batches(len(images), MAX_BATCH):
        _compare("the backbone's output", run(images.numpy()[rows])[0], expected[rows])


def check_fused(engine: Engine, pixels: Pixels, expected: Mapping[str, Floats]) -> None:
    for rows in _batches(len(pixels), engine.max_batch):
        for name, actual in engine.run(pixels[rows]).items():
            _compare(f"`{name}`", actual, expected[name][rows])


def _batches(images: int, largest: int) -> list[Integers]:
    """The rows for a batch of one, of an odd size and of the largest."""
    return [np.arange(size) % images for size in sorted({1, min(3, largest), largest})]


def _compare(what: str, actual: Floats, expected: Floats) -> None:
    if actual.shape != expected.shape:
        problem = f"has shape {actual.shape} in ONNX and {expected.shape} in torch"
    elif not (gap := np.abs(actual - expected).max()) <= TOLERANCE * (1 + np.abs(expected).max()):
        problem = f"differs between ONNX and torch by {gap:.3g}"
    else:
        return
    raise ExportError(
        f"At batch size {len(expected)}, {what} {problem}. No bundle was written. A model that "
        "branches on its input, or mixes the images of a batch, cannot be exported."
    )
