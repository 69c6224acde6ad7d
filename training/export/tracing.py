"""Finds a classifier's logits, features and early layers by walking its graph."""

from collections import defaultdict

from onnx import GraphProto, NodeProto

from training.export.graphs import dependent_on_input

EARLY_LAYERS = 3

_RELABELLING = {"Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Transpose"}
_TO_PROBABILITIES = {"Softmax", "LogSoftmax", "Sigmoid"}
_LINEAR = {"Gemm", "MatMul", "Conv"}
_AFFINE = {"Add", "Sub", "Mul", "Div", "BatchNormalization"}
_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Gelu", "HardSwish", "Tanh"}


class Trace:
    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._varying = dependent_on_input(graph)
        self._producers = {name: node for node in graph.node for name in node.output}
        self._consumers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._consumers[name].append(node)

    def logits(self, output: str) -> str:
        """The output itself, or what enters its final softmax or sigmoid."""
        node = self._behind(output, _RELABELLING)
        return node.input[0] if node and node.op_type in _TO_PROBABILITIES else output

    def features(self, logits: str) -> str | None:
        """What enters the linear layer that ends in `logits`, if there is one."""
        node = self._behind(logits, _RELABELLING | _AFFINE)
        return self._only_varying_input(node) if node and node.op_type in _LINEAR else None

    def early_layers(self) -> list[NodeProto]:
        """The first convolutions, each followed to its activation. Their outputs are NCHW."""
        convolutions = [node for node in self._graph.node if node.op_type == "Conv"]
        planar = [node for node in convolutions if self._only_varying_input(node) and _is_2d(node)]
        return [self._activation_after(node) for node in planar[:EARLY_LAYERS]]

    def _behind(self, tensor: str, skipped: set[str]) -> NodeProto | None:
        node = self._producers.get(tensor)
        while node and node.op_type in skipped:
            source = (
                node.input[0] if node.op_type in _RELABELLING else self._only_varying_input(node)
            )
            if source is None:
                break
            node = self._producers.get(source)
        return node

    def _activation_after(self, node: NodeProto) -> NodeProto:
        while (
            node.op_type not in _ACTIVATIONS and len(after := self._consumers[node.output[0]]) == 1
        ):
            if after[0].op_type not in _AFFINE | _ACTIVATIONS:
                break
            node = after[0]
        return node

    def _only_varying_input(self, node: NodeProto) -> str | None:
        varying = [name for name in node.input if name in self._varying]
        return varying[0] if len(varying) == 1 else None


def _is_2d(convolution: NodeProto) -> bool:
    spatial = [a for a in convolution.attribute if a.name in ("kernel_shape", "strides")]
    return all(len(attribute.ints) == 2 for attribute in spatial)
