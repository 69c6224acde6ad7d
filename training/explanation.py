"""What a bundle keeps so that it can explain its answers."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import helper

from demur.data.samples import Sample, chunks, load_pixels
from demur.images.decoding import to_image
from demur.inference.explanation import ExplanationData, data_url
from demur.tensors import to_npz
from demur.terminal import track
from demur.training.backbones.backbone import Backbone
from demur.training.module.ood import polar
from demur.training.module.stored_features import FeatureStore, StoredSample
from demur.training.splits import Splits

MAX_IMAGES = 5000
THUMBNAIL_SIDE = 96


def explanation_data(
    backbone: Backbone,
    extract: FeatureStore,
    splits: Splits,
    name_of: Callable[[Sample], str] | None,
    earlier: ExplanationData | None = None,
) -> bytes:
    """Names and thumbnails are kept only with `name_of`. An update has the `earlier` ones."""
    samples = (splits.cross_fitted + splits.train)[:MAX_IMAGES]
    images = extract(samples)
    added = onnx.GraphProto(output=[helper.make_empty_tensor_value_info("features")])
    pictures = _pictures(samples, backbone, name_of, earlier) if name_of else []
    data = ExplanationData(
        outputs=np.frombuffer(onnx.ModelProto(graph=added).SerializeToString(), np.uint8),
        directions=polar(images.features, backbone.penultimate)[0].half().numpy(),
        labels=images.labels.numpy(),
        digests=np.array([list(sample.digest[:16]) for sample in samples], np.uint8),
        names=np.array([name for name, _ in pictures], str),
        thumbnails=np.array([thumbnail for _, thumbnail in pictures], bytes),
    )
    return to_npz(vars(data))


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
