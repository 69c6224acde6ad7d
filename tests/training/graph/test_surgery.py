import numpy as np
import onnx.parser
import pytest
import timm
import torch

from demur.images.decoding import DecodeRule
from demur.training.graph.editing import Runner
from demur.training.graph.export import to_onnx
from demur.training.graph.surgery import Preprocessing, expose

PREPROCESSING = Preprocessing(DecodeRule(width=64, height=64, channels=3), [0.5], [0.25])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "stages", "positions"),
    [
        ("resnet10t", {}, ["layer2", "layer3", "layer4"], (2, 3)),
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 2}, ["norm"], (1,)),
    ],
)
def test_the_features_end_in_the_means_and_maxima_of_the_last_stages(
    name, settings, stages, positions
):
    torch.manual_seed(0)
    network, pooled = timm.create_model(name, num_classes=3, **settings).eval(), []
    pixels = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    images = torch.from_numpy(PREPROCESSING.normalise(pixels))
    exposed = expose(to_onnx(network, {"images": images}, ["logits"]), PREPROCESSING, stages=True)
    for stage in stages:
        getattr(network, stage).register_forward_hook(
            lambda _, __, maps: pooled.extend([maps.mean(positions), maps.amax(positions)])
        )
    with torch.no_grad():
        penultimate = network.forward_head(network.forward_features(images), pre_logits=True)
    features, last = Runner(exposed)(pixels)[0], torch.cat(pooled, dim=1)
    assert features.shape[1] == penultimate.shape[1] + last.shape[1] * 3 // len(stages)
    np.testing.assert_allclose(features[:, : penultimate.shape[1]], penultimate, atol=1e-3)
    np.testing.assert_allclose(features[:, -last.shape[1] :], last, atol=1e-3)


@pytest.mark.parametrize("axes", ["hwc", "chw"])
@pytest.mark.parametrize(("height", "width"), [(16, 32), (32, 16), (18, 39), (16, 16)])
def test_maps_are_pooled_over_their_positions_in_either_layout(axes, height, width):
    order = [0, *("chw".index(axis) + 1 for axis in axes)]
    classifier = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        pooling (float[batch, 3, {height}, {width}] x) => (float[batch, n] y) {{
            small = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (x)
            wide = Concat <axis = 1> (small, small, small, small)
            maps = Transpose <perm = {order}> (wide)
            y = Flatten (maps)
        }}""")
    preprocessing = Preprocessing(DecodeRule(width=width, height=height, channels=3), [0], [1])
    pixels = np.full((1, height, width, 3), [0, 51, 255], np.uint8)
    features = Runner(expose(classifier, preprocessing, "maps"))(pixels)[0]
    np.testing.assert_allclose(features, [[0, 0.2, 1] * 4], atol=1e-6)
