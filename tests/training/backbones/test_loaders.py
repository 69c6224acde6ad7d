"""Tiny or untrained models from each library: nothing is downloaded."""

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from demur.data.arrays import array_samples
from demur.data.samples import Dataset
from demur.images.decoding import to_pixels
from demur.inference.engine import Engine
from demur.training.backbones.pretrained import load_backbone, load_pretrained
from demur.training.options import FitOptions

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)
DATASET = Dataset("d", array_samples(IMAGES, "abab"))
PHOTO = Image.fromarray(IMAGES[0]).resize((512, 256), Image.Resampling.BICUBIC)
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}


def load(spec, **options):
    return load_pretrained(FitOptions(backbone=spec, **options), DATASET)


def prepared(pretrained):
    return (to_pixels(PHOTO, pretrained.rule) / 255 - pretrained.mean) / pretrained.std


def assert_same_input(pretrained, theirs):
    assert np.abs(prepared(pretrained) - np.asarray(theirs).transpose(1, 2, 0)).mean() < 0.02


def test_timm_takes_its_own_preprocessing_and_the_checkpoints_classes(tmp_path):
    import timm

    network = timm.create_model("test_resnet", num_classes=7)
    safetensors.torch.save_file(network.state_dict(), tmp_path / "w.safetensors")
    pretrained = load("timm:test_resnet", weights=tmp_path / "w.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_same_input(pretrained, transform(PHOTO))
    assert torch.equal(pretrained.model.fc.weight, network.fc.weight)


def test_torchvision_takes_its_own_preprocessing_unless_overridden(tmp_path):
    from torchvision import models

    torch.save(models.squeezenet1_1(num_classes=7).state_dict(), tmp_path / "w.pt")
    pretrained = load("torchvision:squeezenet1_1", weights=tmp_path / "w.pt")
    assert_same_input(pretrained, models.SqueezeNet1_1_Weights.DEFAULT.transforms()(PHOTO))
    rule = load(
        "torchvision:squeezenet1_1", weights=tmp_path / "w.pt", size=[96, 128], whole_frame=True
    ).rule
    assert (rule.height, rule.width, rule.crop) == (96, 128, None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 56}, "crop_pct": 0.875}),
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}),
    ],
)
def test_transformers_takes_its_own_preprocessing_and_class_order(tmp_path, kind, settings):
    import transformers

    config = transformers.ViTConfig(**VIT, id2label={0: "b", 1: "a"})
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    pretrained = load(f"hf:{tmp_path}")
    assert_same_input(pretrained, processor(PHOTO)["pixel_values"][0])
    assert pretrained.namings == [["b", "a"]]


@pytest.mark.slow
def test_an_encoders_features_begin_with_its_pooled_output_on_the_whole_frame(tmp_path, cache):
    import transformers

    encoder = transformers.Dinov2Model(transformers.Dinov2Config(**VIT, patch_size=8)).eval()
    encoder.save_pretrained(tmp_path)
    window = {"height": 32, "width": 32}
    transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=window).save_pretrained(
        tmp_path
    )
    backbone = load_backbone(FitOptions(backbone=f"hf:{tmp_path}"), DATASET, cache)
    assert (backbone.needs_last_layer, backbone.preprocessing.rule.crop) == (True, None)

    pixels = to_pixels(PHOTO, backbone.preprocessing.rule)[None]
    found = Engine(backbone.graph.SerializeToString(), "cpu", 1).run(pixels)["features"]
    expected = encoder(torch.from_numpy(backbone.preprocessing.normalise(pixels))).pooler_output
    np.testing.assert_allclose(found[:, : backbone.penultimate], expected.detach(), atol=1e-4)


def test_a_timm_model_under_hf_is_timms(tmp_path):
    import timm

    network = timm.create_model("test_resnet", num_classes=2)
    timm.models._hub.save_for_hf(network, tmp_path, {"label_names": ["b", "a"]}, None, True)
    pretrained = load(f"hf:{tmp_path}")
    assert torch.equal(pretrained.model.fc.weight, network.fc.weight)
    assert pretrained.namings == [["b", "a"]]


def test_a_tuned_googlenet_keeps_transform_input(tmp_path):
    from torchvision import models

    theirs = models.googlenet(num_classes=2, transform_input=True, init_weights=False)
    torch.save(theirs.state_dict(), tmp_path / "w.pt")
    pretrained = load("torchvision:googlenet", weights=tmp_path / "w.pt")
    given = models.GoogLeNet_Weights.DEFAULT.transforms()(PHOTO)
    assert_same_input(pretrained, theirs._transform_input(given[None])[0])
    assert not pretrained.model.transform_input
