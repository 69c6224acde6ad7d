"""The shipped LeNet's weights, as the ONNX files that other frameworks would write."""

import numpy as np
import onnx
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper

from tests.conftest import SHIPPED

WEIGHTS = SHIPPED / "backbone.safetensors"
MEAN, STD = 0.1297, 0.307


def write(path, *, opset=13, batch="N", channels_last=False, ending=None, unbatchable=False):
    """`ending`: softmax, spelled_out (as Exp and Div), one_logit (1 against 0) or relu."""
    weights = safetensors.numpy.load_file(WEIGHTS)
    weights["flat"] = np.array([-1 if batch == "N" else batch, 256])
    weights["11.weight"] = weights["11.weight"].T
    if ending == "one_logit":
        for name in ("11.weight", "11.bias"):
            weights[name] = weights[name][..., 1:2] - weights[name][..., :1]
    nodes = []

    def op(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    x = op("Transpose", "x", perm=[0, 3, 1, 2]) if channels_last else "x"
    for layer in "03":
        x = op("Relu", op("Conv", x, f"{layer}.weight", f"{layer}.bias"))
        x = op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = op("Flatten", x, axis=0) if unbatchable else op("Reshape", x, "flat")
    for layer in "79":
        x = op("Relu", op("Gemm", x, f"{layer}.weight", f"{layer}.bias", transB=1))
    if ending != "relu":
        x = op("Add", op("MatMul", x, "11.weight"), "11.bias")
    if ending in ("softmax", "one_logit"):
        x = op("Softmax" if ending == "softmax" else "Sigmoid", x)
    if ending == "spelled_out":
        x = op("Exp", x)
        x = op("Div", x, op("ReduceL1", x, axes=[1]))

    shape = [batch, 28, 28, 1] if channels_last else [batch, 1, 28, 28]
    graph = helper.make_graph(
        nodes,
        "lenet",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, [batch, None])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
        doc_string=f"exported from {path}",
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7), path
    )
    return path
