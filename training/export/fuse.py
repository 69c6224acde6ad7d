"""Joins the backbone and the uncertainty head into one graph."""

import onnx
import torch
from onnx import compose, helper

from service.core.outputs import BATCH, OUTPUT_NAMES
from training.export.convert import to_onnx
from training.export.graphs import copy, opset, output_width, prune, replace, strip_metadata
from training.export.surgery import TAPS
from training.module.head import UncertaintyHead

_PREFIX = "head/"


def fuse(backbone: onnx.ModelProto, head: UncertaintyHead) -> bytes:
    examples = {name: torch.ones(1, output_width(backbone, name)) for name in TAPS}
    exported = to_onnx(head, examples, OUTPUT_NAMES, opset(backbone))
    tail = compose.add_prefix_graph(exported.graph, _PREFIX)

    fused = copy(backbone)
    fused.ir_version = max(backbone.ir_version, exported.ir_version)
    fused.producer_name, fused.producer_version, fused.graph.name = "demur", "", "demur"
    fused.graph.initializer.extend(tail.initializer)
    fused.graph.node.extend(_link(name, _PREFIX + name) for name in TAPS)
    fused.graph.node.extend(tail.node)
    fused.graph.node.extend(_link(_PREFIX + name, name) for name in OUTPUT_NAMES)
    for output in tail.output:
        output.name = output.name.removeprefix(_PREFIX)
        output.type.tensor_type.shape.dim[0].dim_param = BATCH
    replace(fused.graph.output, tail.output)
    prune(fused.graph)
    strip_metadata(fused)
    return bytes(fused.SerializeToString(deterministic=True))


def _link(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [target], f"link/{target}")
