"""Opens a classifier up: uint8 pixels in; features, logits and early-layer statistics out."""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, compose, helper

from demur.service.core.errors import BackboneError
from demur.service.core.images import DecodeRule
from demur.service.core.tensors import BATCH, INPUT, Floats, Pixels
from demur.training.graph.editing import (
    GraphBuilder,
    Runner,
    dependent_on_input,
    dimensions,
    prune,
    replace,
    strip_metadata,
)
from demur.training.progress import say

TAPS = ("features", "logits", "early")

_PREFIX = "backbone/"
_FRONT, _TAPS = "normalise", "taps"

EARLY_LAYERS = 3

_RELABELLING = {"Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Transpose"}
_TO_PROBABILITIES = {"Softmax", "LogSoftmax", "Sigmoid"}
_LINEAR = {"Gemm", "MatMul", "Conv"}
_AFFINE = {"Add", "Sub", "Mul", "Div", "BatchNormalization"}
_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Gelu", "HardSwish", "Tanh"}


@dataclass(frozen=True)
class Preprocessing:
    """`mean` and `std` apply to pixels scaled to 0…1: one value, or one for each channel."""

    rule: DecodeRule
    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        for name, values in (("--mean", self.mean), ("--std", self.std)):
            if len(values) not in (1, self.rule.channels):
                raise BackboneError(
                    f"{name} has {len(values)} values, and the model's input has "
                    f"{self.rule.channels} channel(s). Give one value, or one for each channel."
                )

    def __str__(self) -> str:
        mean, std = (" ".join(f"{x:.4g}" for x in values) for values in (self.mean, self.std))
        return f"{self.rule.height}x{self.rule.width} pixels with mean {mean} and std {std}"

    def normalise(self, pixels: Pixels) -> Floats:
        """(N, height, width, channels) → (N, channels, height, width)."""
        scaled = (pixels / 255 - np.array(self.mean)) / np.array(self.std)
        return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def expose(
    classifier: ModelProto,
    preprocessing: Preprocessing,
    features: str | None = None,
    quiet: bool = False,
) -> ModelProto:
    """`classifier` has one input and one output. `features` names a tensor outright."""
    if features is not None:
        _check_tensor_name(classifier.graph, features)
    model = compose.add_prefix(classifier, _PREFIX)
    graph = model.graph
    trace = GraphTrace(graph)
    logits = trace.logits(graph.output[0].name)
    penultimate = _PREFIX + features if features else trace.features(logits)
    if penultimate is None:
        penultimate = logits
        if not quiet:
            say(
                "The model does not end in a linear layer, so its output serves as the features. "
                "--features can name another tensor."
            )
    early_layers = trace.early_layers()

    _take_pixels(graph, preprocessing)
    tensors = [penultimate, logits, *(node.output[0] for node in early_layers)]
    features_value, logits_value, *early_values = _evaluate(model, tensors, preprocessing)
    taps = GraphBuilder(graph, _TAPS)
    _tap_early(taps, early_layers)
    widths = [
        _tap_features(taps, penultimate, features_value.shape),
        _tap_logits(taps, logits, logits_value),
        2 * (sum(map(len, early_values)) or preprocessing.rule.channels),
    ]
    graph.node.extend(taps.nodes)
    outputs = zip(TAPS, widths, strict=True)
    replace(graph.output, (_batch_of(name, TensorProto.FLOAT, width) for name, width in outputs))
    prune(graph)
    strip_metadata(model)
    return model


def is_added(node: NodeProto) -> bool:
    """Whether `expose` put it there."""
    return node.name.partition("/")[0] in (_FRONT, _TAPS)


def is_channels_last(classifier: GraphProto) -> bool:
    shape = dimensions(classifier.input[0])
    return shape[1] not in (1, 3) and shape[-1] in (1, 3)


def _take_pixels(graph: GraphProto, preprocessing: Preprocessing) -> None:
    """Put the normalisation, and any change of layout or type, in front of the graph."""
    source = graph.input[0]
    element_type = source.type.tensor_type.elem_type
    front = GraphBuilder(graph, _FRONT)
    tensor, per_channel = INPUT, [1, 1, 1, -1]
    if len(dimensions(source)) == 3:  # Grey images with no channel axis.
        tensor, per_channel = front.op("Squeeze", tensor, front.constant(np.array([3]))), [1]
    elif not is_channels_last(graph):
        tensor, per_channel = front.op("Transpose", tensor, perm=[0, 3, 1, 2]), [1, -1, 1, 1]
    if element_type != TensorProto.UINT8:
        mean = 255 * np.array(preprocessing.mean).reshape(per_channel)
        scale = 1 / (255 * np.array(preprocessing.std).reshape(per_channel))
        tensor = front.op("Cast", tensor, to=TensorProto.FLOAT)
        tensor = front.op("Sub", tensor, front.constant(mean.astype(np.float32)))
        tensor = front.op("Mul", tensor, front.constant(scale.astype(np.float32)))
    front.op("Cast", tensor, to=element_type, name=source.name)
    replace(graph.node, [*front.nodes, *graph.node])
    replace(graph.input, [_batch_of(INPUT, TensorProto.UINT8, *preprocessing.rule.shape)])
    del graph.value_info[:]


def _evaluate(
    model: ModelProto, tensors: list[str], preprocessing: Preprocessing
) -> list[NDArray[Any]]:
    """The tensors for one image, to learn their shapes: shape inference often gives up."""
    names = list(dict.fromkeys(tensors))
    replace(model.graph.output, map(helper.make_empty_tensor_value_info, names))
    blank = np.zeros((1, *preprocessing.rule.shape), np.uint8)
    try:
        values: list[NDArray[Any]] = Runner(model)(blank)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise BackboneError(
            f"The model does not run on an image of (height, width, channels) = "
            f"{blank.shape[1:]}. Give its --size. ({error})"
        ) from error
    by_name = dict(zip(names, values, strict=True))
    return [by_name[t][0] if by_name[t].shape[:1] == (1,) else by_name[t] for t in tensors]


def _tap_features(taps: GraphBuilder, tensor: str, shape: tuple[int, ...]) -> int:
    """Feature maps, (C, H, W) or (H, W, C), and tokens (T, C) are averaged over positions."""
    if sum(side > 1 for side in shape) > 1:
        channels_first = len(shape) == 3 and not shape[0] == shape[1] != shape[2]
        channels = 0 if channels_first else len(shape) - 1
        axes = [axis + 1 for axis in range(len(shape)) if axis != channels]
        tensor = taps.op("ReduceMean", tensor, taps.constant(np.array(axes)))
        shape = (shape[channels],)
    width = int(np.prod(shape))
    _rows(taps, tensor, width, "features")
    return width


def _tap_logits(taps: GraphBuilder, tensor: str, example: NDArray[Any]) -> int:
    """One logit z is read as (0, z). A softmax spelled out in other operators is undone."""
    width = example.size
    if width > 1 and example.min() >= 0 and abs(example.sum() - 1) < 1e-3:
        tiny = taps.constant(np.array(1e-30, np.float32))
        taps.op("Log", taps.op("Max", _rows(taps, tensor, width), tiny), name="logits")
        return width
    if width > 1:
        _rows(taps, tensor, width, "logits")
        return width
    zero_and_logit = taps.constant(np.array([[0, 1]], np.float32))
    taps.op("Mul", _rows(taps, tensor, 1), zero_and_logit, name="logits")
    return 2


def _tap_early(taps: GraphBuilder, layers: list[NodeProto]) -> None:
    """Each channel's mean magnitude and RMS. Without convolutions, those of the pixels."""
    maps = [(node.output[0], node.op_type == "Relu") for node in layers]
    if not maps:
        maps = [(taps.op("Transpose", INPUT, perm=[0, 3, 1, 2]), True)]
    statistics = []
    for tensor, nonnegative in maps:
        tensor = taps.op("Cast", tensor, to=TensorProto.FLOAT)
        magnitudes = tensor if nonnegative else taps.op("Abs", tensor)
        mean_square = taps.op("GlobalAveragePool", taps.op("Mul", tensor, tensor))
        statistics += [taps.op("GlobalAveragePool", magnitudes), taps.op("Sqrt", mean_square)]
    taps.op("Flatten", taps.op("Concat", *statistics, axis=1), name="early")


def _rows(taps: GraphBuilder, tensor: str, width: int, name: str | None = None) -> str:
    flat = taps.op("Reshape", tensor, taps.constant(np.array([-1, width])))
    return taps.op("Cast", flat, to=TensorProto.FLOAT, name=name)


def _batch_of(name: str, element_type: int, *shape: int) -> Any:
    return helper.make_tensor_value_info(name, element_type, [BATCH, *shape])


def _check_tensor_name(graph: GraphProto, name: str) -> None:
    names = [output for node in graph.node for output in node.output]
    if name not in names:
        likely = difflib.get_close_matches(name, names, n=5) or names[-8:]
        raise BackboneError(
            f"--features: the model has no tensor {name!r}. Perhaps one of {likely}."
        )


class GraphTrace:
    """Finds a classifier's logits, features and early layers by walking its graph."""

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
