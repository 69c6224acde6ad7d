"""Exports torch to ONNX, fuses backbone and head, and checks both against what torch computes."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import torch
from onnx import TensorProto, compose, helper, version_converter
from torch import Tensor, nn

from demur.bundle.split import HEAD_PREFIX, LINK_PREFIX
from demur.errors import ExportError
from demur.inference.devices import available_cores, open_session
from demur.inference.engine import Engine
from demur.tensors import (
    ANOMALY_MAP,
    BATCH,
    OUTPUT_NAMES,
    Floats,
    Integers,
    Outputs,
    Pixels,
    Precision,
)
from demur.training.graph.editing import (
    Runner,
    copy,
    dimensions,
    opset,
    prune,
    replace,
    strip_metadata,
)
from demur.training.graph.surgery import TAPS

OPSET = 20

MAX_BATCH = 32
TOLERANCE = 2e-3
# Below fp32, another batch size may round an activation the other way. And the OOD outputs are in
# units of the familiar images' spread, which magnifies rounding where those are much alike.
COARSE_TOLERANCE = 0.02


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


def fuse(
    backbone: onnx.ModelProto, head: nn.Module, outputs: Sequence[str] = OUTPUT_NAMES
) -> bytes:
    """The head takes the backbone's outputs, in their order."""
    shapes = {tap.name: [side or 1 for side in dimensions(tap)] for tap in backbone.graph.output}
    examples = {name: torch.ones(shape) for name, shape in shapes.items()}
    exported = _traced(head, examples, outputs, opset(backbone))
    tail = compose.add_prefix_graph(exported.graph, HEAD_PREFIX)

    fused = copy(backbone)
    fused.ir_version = max(backbone.ir_version, exported.ir_version)
    fused.producer_name, fused.producer_version, fused.graph.name = "demur", "", "demur"
    fused.graph.initializer.extend(tail.initializer)
    fused.graph.node.extend(_link(name, HEAD_PREFIX + name) for name in examples)
    fused.graph.node.extend(tail.node)
    fused.graph.node.extend(_link(HEAD_PREFIX + name, name) for name in outputs)
    declared = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *value.shape[1:]])
        for name, value in zip(outputs, head(*examples.values()), strict=True)
    )
    replace(fused.graph.output, declared)
    prune(fused.graph)
    strip_metadata(fused)
    return bytes(fused.SerializeToString(deterministic=True))


class FusedHead:
    """The head of a fused graph alone, for images whose features are known."""

    def __init__(self, fused: bytes) -> None:
        model = onnx.load_from_string(fused)
        graph = model.graph
        replace(graph.node, [node for node in graph.node if not {*node.output} & {*TAPS}])
        prune(graph)
        self._taps = [tap for tap in TAPS if any(tap in node.input for node in graph.node)]
        inputs = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in self._taps)
        replace(graph.input, inputs)
        self._session = open_session(model.SerializeToString(), "cpu", available_cores())

    def __call__(self, *taps: Tensor) -> Outputs:
        given = dict(zip(TAPS, taps, strict=True))
        feeds = {name: given[name].numpy() for name in self._taps}
        return Outputs(*self._session.run(OUTPUT_NAMES, feeds))


def _traced(
    head: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], opset: int
) -> onnx.ModelProto:
    """The head never branches, so a trace is exact, and takes a twentieth of `to_onnx`'s time.

    torch has deprecated this exporter. If it goes, `to_onnx` does the same.
    """
    file = io.BytesIO()
    with quiet():
        torch.onnx.export(
            head.eval(),
            tuple(torch.cat([example] * 2) for example in inputs.values()),
            cast(Path, file),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: BATCH} for name in (*inputs, *outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    traced = onnx.load_from_string(file.getvalue())
    return traced if opset == OPSET else version_converter.convert_version(traced, opset)


def _link(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [target], LINK_PREFIX + target)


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
    for rows in _batches(len(pixels), engine.max_batch):
        for name, actual in engine.run(pixels[rows]).items():
            is_coarse = precision != "fp32" or name.startswith(("ood_", ANOMALY_MAP))
            tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCE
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
