"""Holds every exported graph to what torch computes."""

from collections.abc import Mapping

import numpy as np
import onnx

from service.core.arrays import Floats, Integers, Pixels
from service.core.devices import Precision
from service.core.engine import Engine
from training.errors import ExportError
from training.export.graphs import Runner

MAX_BATCH = 32
TOLERANCE = 2e-3
COARSE_TOLERANCE = 0.02  # Below fp32, another batch size may round an activation the other way.


def agree(actual: Floats, expected: Floats, tolerance: float = TOLERANCE) -> bool:
    limit = tolerance * (1 + np.abs(expected).max())
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= limit)


def check_classifier(
    graph: onnx.ModelProto, images: Floats, expected: Floats, largest: int
) -> None:
    run = Runner(graph)
    for rows in _batches(len(images), largest):
        try:
            actual = run(images[rows])[0]
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise ExportError(
                f"The exported model fails at batch size {len(rows)}: {error}"
            ) from error
        _compare("the backbone's output", actual, expected[rows], TOLERANCE)


def check_fused(
    engine: Engine, pixels: Pixels, expected: Mapping[str, Floats], precision: Precision
) -> None:
    tolerance = TOLERANCE if precision == "fp32" else COARSE_TOLERANCE
    for rows in _batches(len(pixels), engine.max_batch):
        for name, actual in engine.run(pixels[rows]).items():
            _compare(f"`{name}`", actual, expected[name][rows], tolerance)


def _batches(images: int, largest: int) -> list[Integers]:
    """The rows for a batch of one, of an odd size and of the largest."""
    return [np.arange(size) % images for size in sorted({1, min(3, largest), largest})]


def _compare(what: str, actual: Floats, expected: Floats, tolerance: float) -> None:
    if agree(actual, expected, tolerance):
        return
    problem = f"has shape {actual.shape} in ONNX and {expected.shape} in torch"
    if actual.shape == expected.shape:
        problem = f"differs between ONNX and torch by {np.abs(actual - expected).max():.3g}"
    raise ExportError(
        f"At batch size {len(expected)}, {what} {problem}. No bundle was written. A model that "
        "branches on its input, or mixes the images of a batch, cannot be exported."
    )
