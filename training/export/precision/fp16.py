"""Half precision."""

from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from service.core.arrays import Pixels
from training.errors import ExportError
from training.export.graphs import Builder, Runner, copy, dependent_on_input, inputs_of, replace
from training.export.precision.body import body

LARGEST = float(np.finfo(np.float16).max) / 2  # Other images may excite the model more.

_ENDS = "half precision ends at 6.55e+04"


def to_fp16(model: ModelProto, batches: Iterable[Pixels]) -> ModelProto:
    """The body is converted on its own, since the converter rounds even what it skips."""
    model = shape_inference.infer_shapes(model, data_prop=True)
    graph = model.graph
    inside = body(graph)
    _check_range(model, inside, batches)
    names = {node.name for node in inside}
    outside = [node for node in graph.node if node.name not in names]
    part = _cut_out(model, inside, outside)
    _check_constants(part)
    half = convert_float_to_float16(part, keep_io_types=True).graph

    # A constant that both parts use is now two.
    renamed = {tensor.name: f"{tensor.name}/fp16" for tensor in half.initializer}
    for tensor in half.initializer:
        tensor.name = renamed[tensor.name]
    for node in half.node:
        replace(node.input, [renamed.get(name, name) for name in node.input])
    graph.initializer.extend(half.initializer)
    replace(graph.node, [*outside, *half.node])
    OnnxModel.graph_topological_sort(graph, is_deterministic=True)
    return model


def _cut_out(model: ModelProto, inside: list[NodeProto], outside: list[NodeProto]) -> ModelProto:
    graph = model.graph
    values = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    made = {name for node in inside for name in node.output}
    read = {name for node in inside for name in inputs_of(node)}
    wanted = {name for node in outside for name in inputs_of(node)}
    wanted.update(output.name for output in graph.output)
    part = helper.make_graph(
        inside,
        "body",
        [values[name] for name in sorted((read - made) & dependent_on_input(graph))],
        [values[name] for name in sorted(made & wanted)],
        [tensor for tensor in graph.initializer if tensor.name in read],
    )
    return helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)


def _check_constants(part: ModelProto) -> None:
    """The converter clamps them, which only the negative ones of an attention mask survive."""
    for tensor in part.graph.initializer:
        is_float = tensor.data_type == TensorProto.FLOAT
        if is_float and (peak := numpy_helper.to_array(tensor).max(initial=0)) > 2 * LARGEST:
            raise ExportError(f"{tensor.name!r} holds {peak:.3g}, and {_ENDS}")


def _check_range(model: ModelProto, nodes: list[NodeProto], batches: Iterable[Pixels]) -> None:
    """A CPU computes most of a half-precision graph in fp32, and would hide an overflow."""
    watched = copy(model)
    graph = watched.graph
    floats = {
        value.name
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    tensors = [name for node in nodes for name in node.output if name in floats]
    build = Builder(graph, "range")
    peaks = [build.op("ReduceMax", build.op("Abs", name), keepdims=0) for name in tensors]
    graph.node.extend(build.nodes)
    replace(graph.output, map(helper.make_empty_tensor_value_info, peaks))
    reached = np.max(list(map(Runner(watched), batches)), axis=0)
    if reached.max() > LARGEST:
        raise ExportError(
            f"{tensors[reached.argmax()]!r} reaches {reached.max():.3g} on the training images, "
            f"and {_ENDS}"
        )
