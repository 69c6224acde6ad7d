"""What a bundle keeps so that it can explain its answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper
from sklearn.linear_model import Ridge

from demur.data.samples import Sample, chunks, load_pixels
from demur.images.decoding import to_image
from demur.inference.explanation import ExplanationData, data_url
from demur.tensors import Floats, to_npz
from demur.terminal import track
from demur.training.backbones.backbone import Backbone, Features
from demur.training.graph.editing import GraphBuilder, Runner, copy, replace
from demur.training.module.fitting import FittedHead
from demur.training.module.head import outputs_of
from demur.training.module.last_layer import Standardise
from demur.training.module.ood import polar
from demur.training.module.stored_features import FeatureStore, StoredSample
from demur.training.splits import Splits

MAX_IMAGES = 5000
THUMBNAIL_SIDE = 96

_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "AveragePool"}
_SAME_VALUES = {
    "Cast",
    "Flatten",
    "Identity",
    "Reshape",
    "Squeeze",
    "QuantizeLinear",
    "DequantizeLinear",
}


class PooledMap(NamedTuple):
    tensor: str
    shape: tuple[int, ...]  # For one image.
    channels: int
    column: int
    is_maximum: bool


def explanation_data(
    backbone: Backbone,
    fitted: FittedHead,
    extract: FeatureStore,
    splits: Splits,
    name_of: Callable[[Sample], str] | None,
    earlier: ExplanationData | None = None,
) -> bytes:
    """Names and thumbnails are kept only with `name_of`. An update has the `earlier` ones."""
    samples = (splits.cross_fitted + splits.train)[:MAX_IMAGES]
    images = extract(samples)
    pooled = list(_pooled_maps(backbone))
    added = onnx.GraphProto()
    builder = GraphBuilder(added, "explanation")
    planes = {each: _as_planes(builder, each, backbone) for each in pooled}
    maps = {each: tensor for each, tensor in planes.items() if tensor}
    added.node.extend(builder.nodes)
    added.output.extend(map(helper.make_empty_tensor_value_info, ["features", *maps.values()]))
    pictures = _pictures(samples, backbone, name_of, earlier) if name_of else []
    data = ExplanationData(
        outputs=np.frombuffer(onnx.ModelProto(graph=added).SerializeToString(), np.uint8),
        maps=np.array(list(maps.values()), str),
        columns=np.array([each.column for each in maps], int),
        is_maximum=np.array([each.is_maximum for each in maps], bool),
        weights=_class_weights(fitted, images) if maps else np.empty(0),
        centre=images.features.mean(dim=0).numpy(),
        directions=polar(images.features, backbone.penultimate)[0].half().numpy(),
        labels=images.labels.numpy(),
        digests=np.array([list(sample.digest[:16]) for sample in samples], np.uint8),
        names=np.array([name for name, _ in pictures], str),
        thumbnails=np.array([thumbnail for _, thumbnail in pictures], bytes),
    )
    return to_npz(vars(data))


def _pooled_maps(backbone: Backbone) -> Iterator[PooledMap]:
    """The parts of `features` that are a mean or a maximum over the positions of a map."""
    producers = {name: node for node in backbone.graph.graph.node for name in node.output}
    parts, pools = list(producers["features"].input), {}
    for part in parts:
        node = producers[part]
        while node.op_type in _SAME_VALUES and node.input[0] in producers:
            node = producers[node.input[0]]
        if node.op_type in _POOLS:
            pools[part] = node
    tensors = list(dict.fromkeys([*parts, *(node.input[0] for node in pools.values())]))
    probe = copy(backbone.graph)
    replace(probe.graph.output, map(helper.make_empty_tensor_value_info, tensors))
    values = Runner(probe)(np.zeros((1, *backbone.preprocessing.rule.shape), np.uint8))
    shapes = {name: value.shape[1:] for name, value in zip(tensors, values, strict=True)}
    column = 0
    for part in parts:
        [width] = shapes[part]
        if pool := pools.get(part):
            source = pool.input[0]
            yield PooledMap(source, shapes[source], width, column, "Max" in pool.op_type)
        column += width


def _as_planes(builder: GraphBuilder, pooled: PooledMap, backbone: Backbone) -> str | None:
    """The map as (N, C, H, W), if its layout is plain."""
    tensor, shape, rule = pooled.tensor, pooled.shape, backbone.preprocessing.rule
    if len(shape) == 3 and shape[0] == pooled.channels:
        return builder.op("Identity", tensor)
    if len(shape) == 2 and shape[1] == pooled.channels and rule.height == rule.width:
        side = int(shape[0] ** 0.5)  # The patches come after any class and register tokens.
        patches = builder.constant(np.arange(shape[0] - side**2, shape[0]).reshape(side, side))
        tensor = builder.op("Gather", tensor, patches, axis=1)
    elif len(shape) != 3 or shape[2] != pooled.channels:
        return None
    return builder.op("Transpose", tensor, perm=[0, 3, 1, 2])


def _class_weights(fitted: FittedHead, images: Features) -> Floats:
    """The last layer, recovered by regression, which serves for the backbone's own too."""
    logits = [outputs_of(fitted.head, *part).backbone_logits for part in _in_parts(images)]
    targets = np.concatenate(logits)
    standardise = Standardise(images.features, each=True)
    ridge = Ridge().fit(standardise(images.features), targets - targets.mean(1, keepdims=True))
    return np.asarray(ridge.coef_ / standardise.scale.numpy(), np.float32)


def _in_parts(images: Features) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(tap.split(256) for tap in images.taps), strict=True)


def _pictures(
    samples: Sequence[Sample],
    backbone: Backbone,
    name_of: Callable[[Sample], str],
    earlier: ExplanationData | None,
) -> list[tuple[str, bytes]]:
    """Each image's name, and the model's input in small."""
    known: dict[bytes, tuple[str, bytes]] = {}
    if earlier:
        pairs = zip(earlier.names, earlier.thumbnails, strict=True)
        known = dict(zip(map(bytes, earlier.digests), pairs, strict=True))
    new = [
        sample
        for sample in samples
        if not isinstance(sample, StoredSample) and sample.digest[:16] not in known
    ]
    for batch in track(chunks(new), "Making thumbnails"):
        for sample, pixels in zip(
            batch, load_pixels(batch, backbone.preprocessing.rule), strict=True
        ):
            (image := to_image(pixels)).thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            known[sample.digest[:16]] = name_of(sample), data_url(image, quality=80).encode()
    return [known.get(sample.digest[:16], ("", b"")) for sample in samples]
