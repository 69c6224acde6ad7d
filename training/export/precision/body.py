"""Finds the part of an exposed backbone that may lose precision."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from service.core.devices import ort
from training.errors import ExportError
from training.export.graphs import ancestors, dependent_on_input, replace
from training.export.surgery import is_added

_WEIGHTED = {"Conv", "Gemm", "MatMul"}


def simplified(exposed: ModelProto) -> ModelProto:
    """With constants and batch norms folded into the weights, and a name for every node."""
    types = {tensor.data_type for tensor in exposed.graph.initializer}
    quantised = any(node.op_type.endswith("uantizeLinear") for node in exposed.graph.node)
    if quantised or types & {TensorProto.FLOAT16, TensorProto.BFLOAT16}:
        raise ExportError("the model is not in fp32 to begin with")
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # Portable.
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        ort.InferenceSession(exposed.SerializeToString(), options, ["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    replace(model.opset_import, exposed.opset_import)
    for node in model.graph.node:
        if not is_added(node):
            node.name = node.output[0] + "/node"
    return model


def body(graph: GraphProto) -> list[NodeProto]:
    """The classifier's own nodes up to its features, and never its last layer.

    Eight bits would clip the top logit, and the squares of the early layers overflow sixteen.
    """
    weighted = with_weights(graph)
    upstream = {node.name for node in ancestors(graph, "features")}
    if weighted and weighted[-1].name in upstream:  # The model's output serves as its features.
        upstream = {node.name for node in ancestors(graph, weighted[-1].input[0])}
    if not any(node.name in upstream for node in weighted):
        raise ExportError("the model has no convolution or linear layer before its last")
    return [node for node in graph.node if node.name in upstream and not is_added(node)]


def with_weights(graph: GraphProto) -> list[NodeProto]:
    """Convolutions and linear layers, and not attention's products of two activations."""
    varying = dependent_on_input(graph)
    return [n for n in graph.node if n.op_type in _WEIGHTED and n.input[1] not in varying]
