"""Opens a classifier up: uint8 pixels in; features, logits and early-layer statistics out."""

import difflib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, compose, helper

from service.core.outputs import BATCH, INPUT
from training.backbones.preprocessing import Preprocessing
from training.errors import BackboneError
from training.export.graphs import Builder, Runner, dimensions, prune, replace, strip_metadata
from training.export.tracing import Trace
from training.progress import say

TAPS = ("features", "logits", "early")

_PREFIX = "backbone/"
_FRONT, _TAPS = "normalise", "taps"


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
    trace = Trace(graph)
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
    taps = Builder(graph, _TAPS)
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
    front = Builder(graph, _FRONT)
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


def _tap_features(taps: Builder, tensor: str, shape: tuple[int, ...]) -> int:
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


def _tap_logits(taps: Builder, tensor: str, example: NDArray[Any]) -> int:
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


def _tap_early(taps: Builder, layers: list[NodeProto]) -> None:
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


def _rows(taps: Builder, tensor: str, width: int, name: str | None = None) -> str:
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
