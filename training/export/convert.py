"""torch → ONNX."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from training.errors import ExportError

OPSET = 20


def to_onnx(
    network: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], opset: int = OPSET
) -> onnx.ModelProto:
    """A graph whose first dimension is free. `inputs` are examples, by name."""
    # Two rows: an example of one would freeze the batch size at 1.
    examples = tuple(torch.cat([example[:1], example[:1]]) for example in inputs.values())
    try:
        with quiet():
            program = torch.onnx.export(
                network.eval(),
                examples,
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=tuple({0: "batch"} for _ in examples),
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ExportError(
            f"torch cannot export {type(network).__name__} to ONNX: {cause} "
            "If you can export it another way, give the .onnx file as --backbone."
        ) from error
    assert program is not None
    return program.model_proto


@contextmanager
def quiet() -> Iterator[None]:
    """Exporters and converters warn about their internals; the checks that follow count."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
