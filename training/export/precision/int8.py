"""Static quantisation: every scale is fixed here, so no answer depends on its batch-mates."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, numpy_helper, shape_inference
from onnxruntime.quantization import QuantType, quantize_static

from service.core.arrays import Pixels
from service.core.outputs import INPUT
from training.export.graphs import Builder, dependent_on_input, dimensions, replace
from training.export.precision.body import body, with_weights
from training.export.surgery import is_added

# Between convolutions, these stay in eight bits, which saves two conversions each.
_BETWEEN = {"Add", "AveragePool", "Clip", "Concat", "MaxPool", "Pad", "Relu", "Slice"}

_Shapes = dict[str, list[int | None]]  # Of each tensor, for one image.


def to_int8(model: ModelProto, batches: Iterable[Pixels]) -> ModelProto:
    """The range of each activation is the one that it has on `batches`."""
    chosen = _worth_quantising(model.graph)
    model = shape_inference.infer_shapes(model)
    shapes = {value.name: dimensions(value)[1:] for value in model.graph.value_info}
    _pool_channels_last(model.graph, shapes)
    _normalise_by_rows(model.graph, shapes)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantize_static(
            model,
            path,
            _Reader(batches),
            nodes_to_quantize=chosen,
            per_channel=True,
            activation_type=QuantType.QUInt8,  # x86 multiplies unsigned by signed bytes.
            reduce_range=True,  # Without VNNI, sums of full-range products saturate.
        )
        return onnx.load(path)


def _worth_quantising(graph: GraphProto) -> list[str]:
    """A transformer's residual stream and attention stay in float: they have wide outliers."""
    varying, weighted = dependent_on_input(graph), {node.name for node in with_weights(graph)}
    chosen: list[str] = []
    maps: set[str] = set()
    for node in body(graph):
        between = node.op_type in _BETWEEN and maps.issuperset(varying.intersection(node.input))
        if between or node.name in weighted:
            chosen.append(node.name)
        if between or node.op_type == "Conv":
            maps.update(node.output)
    return chosen


def _pool_channels_last(graph: GraphProto, shapes: _Shapes) -> None:
    """Integer convolutions run channels last, and the early layers' means would transpose them.

    As a product with equal weights, a mean reads a map as it lies: the transposes cancel out.
    """
    build = Builder(graph, "pooling")
    for node in graph.node:
        is_mean = is_added(node) and node.op_type == "GlobalAveragePool"
        match shapes.get(node.input[0]) if is_mean else None:
            case [int(channels), int(height), int(width)]:
                weights = np.full((1, height * width), 1 / (height * width), np.float32)
                maps = build.op("Transpose", node.input[0], perm=[0, 2, 3, 1])
                rows = build.op("Reshape", maps, build.constant(np.array([0, -1, channels])))
                means = build.op("MatMul", build.constant(weights), rows)
                shape = build.constant(np.array([0, channels, 1, 1]))
                build.op("Reshape", means, shape, name=node.output[0])
            case _:
                build.nodes.append(node)
    replace(graph.node, build.nodes)


def _normalise_by_rows(graph: GraphProto, shapes: _Shapes) -> None:
    """Channels last, a constant for each colour would be applied three numbers at a time."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in filter(is_added, graph.node):
        if node.op_type in ("Sub", "Mul") and (tensor := constants.get(node.input[1])):
            match list(tensor.dims), shapes.get(node.output[0]):
                case [1, 3, 1, 1], [3, _, int(width)]:
                    row = numpy_helper.to_array(tensor).repeat(width, axis=3)
                    tensor.CopyFrom(numpy_helper.from_array(row, tensor.name))


class _Reader:
    def __init__(self, batches: Iterable[Pixels]) -> None:
        self._feeds = ({INPUT: batch} for batch in batches)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._feeds, None)
