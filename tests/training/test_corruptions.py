import numpy as np
import pytest
from PIL import Image

from demur.data.arrays import array_samples
from demur.images.decoding import DecodeRule
from demur.training.corruptions import (
    KINDS,
    TUNING_KINDS,
    corrupt,
    corrupted,
    handled,
    outliers,
)

CIFAR_C = """gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur
snow frost fog brightness contrast elastic_transform pixelate jpeg_compression"""


def scenes(height, width, channels):
    coarse = np.random.default_rng(0).integers(30, 220, (8, 6, 6, 3), np.uint8)
    images = [Image.fromarray(each).resize((width, height)) for each in coarse]
    return np.stack(images)[..., :channels]


def distance(first, second):
    return np.abs(first.astype(float) - second).mean()


def test_a_fit_sees_none_of_the_fifteen_standard_kinds():
    assert set(KINDS) - set(TUNING_KINDS) == set(CIFAR_C.split())


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 41, 1), (96, 64, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_repeats_itself_and_grows_with_severity(kind, shape):
    pixels = scenes(*shape)
    mild, severe = (corrupt(pixels, kind, severity) for severity in (1, 5))
    assert (severe.shape, severe.dtype) == (pixels.shape, np.uint8)
    assert np.array_equal(severe, corrupt(pixels, kind, 5))
    assert 0 < distance(mild, pixels) < distance(severe, pixels) < 100


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_takes_a_tiny_blank_image(kind):
    assert corrupt(np.zeros((1, 2, 3, 1), np.uint8), kind, 5).shape == (1, 2, 3, 1)


@pytest.mark.parametrize("shape", [(32, 32, 3), (20, 31, 1)])
def test_altered_copies_depend_on_their_original_alone(shape):
    rule = DecodeRule(height=shape[0], width=shape[1], channels=shape[2])
    pixels = scenes(*shape)
    samples = array_samples(pixels.squeeze(), "abcdefgh")
    distances, digests = [], {sample.digest for sample in samples}
    for alter in (handled, corrupted, outliers):
        copies = np.stack([copy.pixels(rule) for copy in alter(samples)])
        assert np.array_equal(alter(samples[3:])[0].pixels(rule), copies[3])
        assert [copy.label for copy in alter(samples)] == list("abcdefgh")
        digests |= {copy.digest for copy in alter(samples)}
        distances.append(distance(copies, pixels))
    assert 0 < distances[0] < distances[1] < distances[2]
    assert len(digests) == 4 * len(samples)
