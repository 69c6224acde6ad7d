"""Reading, editing and running ONNX graphs."""

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from demur.inference.devices import available_cores, open_session, ort


class GraphBuilder:
    """Collects new nodes and constants under one prefix, so that no name clashes."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self.nodes: list[NodeProto] = []

    def constant(self, value: NDArray[Any]) -> str:
        name = f"{self._prefix}/constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def op(self, kind: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        node_name = f"{self._prefix}/{kind}_{len(self.nodes)}"
        output = name or node_name
        self.nodes.append(helper.make_node(kind, inputs, [output], node_name, **attributes))
        return output


def opset(model: ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def copy(model: ModelProto) -> ModelProto:
    duplicate = ModelProto()
    duplicate.CopyFrom(model)
    return duplicate


def replace(field: Any, items: Iterable[Any]) -> None:
    """Assign to a repeated protobuf field."""
    items = list(items)
    del field[:]
    field.extend(items)


def dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    return [d.dim_value if d.dim_value > 0 else None for d in value.type.tensor_type.shape.dim]


def output_width(model: ModelProto, name: str) -> int:
    [output] = (output for output in model.graph.output if output.name == name)
    return int(output.type.tensor_type.shape.dim[1].dim_value)


def parameter_count(model: ModelProto) -> int:
    return sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer)


def dependent_on_input(graph: GraphProto, beyond_shape: bool = False) -> set[str]:
    """The tensors that change with the image, or with its pixels alone. All others are weights."""
    dependent = {value.name for value in graph.input}
    for node in graph.node:
        reads_values = not (beyond_shape and node.op_type in ("Shape", "Size"))
        if reads_values and dependent.intersection(inputs_of(node)):
            dependent.update(node.output)
    return dependent


def ancestors(graph: GraphProto, tensor: str) -> list[NodeProto]:
    """The nodes that `tensor` is computed from, last first."""
    needed, found = {tensor}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(inputs_of(node))
            found.append(node)
    return found


def sort_nodes(graph: GraphProto) -> None:
    """Each after those that it reads. onnxruntime takes any order, and some converters use that."""
    place = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    sources = {
        at: [place[name] for name in inputs_of(node) if name in place]
        for at, node in enumerate(graph.node)
    }
    if any(source >= at for at in sources for source in sources[at]):
        replace(graph.node, [graph.node[at] for at in TopologicalSorter(sources).static_order()])


def prune(graph: GraphProto) -> None:
    """Drop the nodes and weights that no output needs."""
    needed = {value.name for value in graph.output}
    for position in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[position].output):
            needed.update(inputs_of(graph.node[position]))
        else:
            del graph.node[position]
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in needed:
            del graph.initializer[position]


def strip_metadata(message: Message) -> None:
    """Exporters leave stack traces, and so the paths of their machine, on every node."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is not None and field.is_repeated:
            for child in getattr(message, field.name):
                strip_metadata(child)
        elif field.message_type is not None and message.HasField(field.name):
            strip_metadata(getattr(message, field.name))


class Runner:
    """Runs a graph of one input on the CPU, whatever that input is."""

    def __init__(self, model: ModelProto) -> None:
        self._session = open_session(model.SerializeToString(), "cpu", available_cores())
        self._input = model.graph.input[0].name

    def __call__(self, images: NDArray[Any]) -> list[NDArray[Any]]:
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4  # A failure is raised, and need not be logged as well.
        return list(self._session.run(None, {self._input: images}, quiet))


def inputs_of(node: NodeProto) -> Iterator[str]:
    """With those that the branches of an If or the body of a Loop read from outside."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)
