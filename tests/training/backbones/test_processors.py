"""Our pixels against those of each library's own processor, on a pattern at several scales."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from demur.data.arrays import array_samples
from demur.errors import BackboneError
from demur.images.decoding import to_pixels
from demur.training.backbones.processors import check_colours, check_frames, measure

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

COARSE = np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8)
PHOTO = Image.fromarray(COARSE).resize((700, 400), Image.Resampling.BICUBIC)
SAMPLES = array_samples([np.asarray(PHOTO)] * 3, "abc")
NETWORK = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())


def of_transformers(kind, **settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    return lambda image: processor(image)["pixel_values"][0]


def of_timm(**settings):
    return timm.data.create_transform(**{"input_size": (3, 96, 96), "crop_pct": 0.8} | settings)


@pytest.mark.parametrize(
    ("processor", "interpolation"),
    [
        (lambda: of_transformers("MobileViT", size={"shortest_edge": 288}), "bicubic"),
        (lambda: of_transformers("DeiT"), "bicubic"),
        (lambda: of_transformers("EfficientNet", resample=0, rescale_offset=True), "nearest"),
        (lambda: of_transformers("Levit"), "bicubic"),
        (lambda: of_transformers("PoolFormer"), "bicubic"),
        (lambda: of_transformers("ConvNext", size={"shortest_edge": 384}, resample=2), "bilinear"),
        (lambda: of_timm(crop_mode="squash", interpolation="lanczos"), "lanczos"),
        (lambda: of_timm(input_size=(3, 64, 128)), "bilinear"),
    ],
)
def test_what_is_measured_gives_the_processors_own_pixels(processor, interpolation):
    theirs = processor()
    ours = measure(theirs, 3)
    gap = ours.normalise(to_pixels(PHOTO, ours.rule)[None])[0] - np.asarray(theirs(PHOTO))
    assert np.abs(gap.transpose(1, 2, 0) * ours.std).mean() * 255 < 3.5  # Half a pixel.
    assert ours.rule.interpolation == interpolation
    check_colours(theirs, ours)
    check_frames(theirs, ours, NETWORK, SAMPLES)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda: of_timm(crop_mode="border"), "pads or cuts .* --whole-frame"),
        (lambda: of_transformers("Bit", do_center_crop=False), "a shape of its own"),
        (lambda: lambda image: (of_timm()(image) + 3) ** 2, "more to the colours"),
        (lambda: of_transformers("Siglip2"), "patches"),
    ],
)
def test_a_processor_that_cannot_be_followed_stops_the_fit(processor, message):
    def adopt(theirs):
        check_colours(theirs, ours := measure(theirs, 3))
        check_frames(theirs, ours, NETWORK, SAMPLES)

    with pytest.raises(BackboneError, match=message):
        adopt(processor())
