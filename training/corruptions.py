"""Images made from the data's own: corrupted, harmlessly re-saved, or turned into outliers.

The kinds of corruption are those of Hendrycks and Dietterich (2019). The code is ours and works at
any size, so figures on it are not comparable with CIFAR-C's. Each kind takes images
(N, height, width, channels) in 0…1. Lengths are in pixels at a side of 32.
"""

import hashlib
import io
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import fft, ndimage, signal

from demur.data.samples import Sample
from demur.images.decoding import DecodeRule
from demur.tensors import Floats, Pixels

SEVERITIES = (1, 2, 3, 4, 5)

Family = Literal["noise", "blur", "weather", "digital"]

VERSION = 1  # Part of each digest: raise it when an alteration gives other pixels.

Change = Callable[[Pixels, Generator], Pixels]  # On a batch of one.

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Kind:
    family: Family
    apply: Callable[[Floats, float, Generator], Floats]
    strengths: tuple[float, float, float, float, float]


def corrupt(pixels: Pixels, kind: str, severity: int, seed: int = 0) -> Pixels:
    """The same pixels, kind, severity and seed give the same result."""
    random = np.random.default_rng([seed, severity, zlib.crc32(kind.encode())])
    images = pixels.astype(np.float32) / 255
    return _to_bytes(KINDS[kind].apply(images, KINDS[kind].strengths[severity - 1], random))


def _gaussian_noise(images: Floats, deviation: float, random: Generator) -> Floats:
    return images + deviation * random.standard_normal(images.shape, np.float32)


def _shot_noise(images: Floats, photons: float, random: Generator) -> Floats:
    return np.asarray(random.poisson(images * photons) / photons)


def _impulse_noise(images: Floats, share: float, random: Generator) -> Floats:
    draw = random.random(images.shape, np.float32)
    return np.where(draw < share, draw < share / 2, images)


def _speckle_noise(images: Floats, deviation: float, random: Generator) -> Floats:
    return images * _gaussian_noise(np.ones_like(images), deviation, random)


def _blotches(images: Floats, deviation: float, random: Generator) -> Floats:
    return images + deviation * _texture(images, random.uniform(0.5, 3), random)


def _defocus_blur(images: Floats, radius: float, _: Generator) -> Floats:
    radius *= _scale(images)
    offsets = np.arange(-np.ceil(radius), np.ceil(radius) + 1)
    disc = (radius + 0.5 - np.hypot(offsets, offsets[:, None])).clip(0, 1)
    return _convolve(images, disc[None])


def _glass_blur(images: Floats, reach: float, random: Generator) -> Floats:
    offsets = random.uniform(-1, 1, (2, *images.shape[:3])) * reach * _scale(images)
    return _gaussian_blur(_displace(images, offsets, order=0), 0.4, random)


def _motion_blur(images: Floats, length: float, random: Generator) -> Floats:
    angles = random.uniform(-np.pi / 4, np.pi / 4, len(images))
    return _convolve(images, _strokes(length * _scale(images), angles))


def _zoom_blur(images: Floats, zoom: float, _: Generator) -> Floats:
    def zoomed(factor: float) -> Floats:
        down, across = (_zoom_matrix(side, factor) for side in images.shape[1:3])
        return np.moveaxis(down @ np.moveaxis(images, 3, 1) @ across.T, 1, 3)

    return np.asarray(np.mean([zoomed(factor) for factor in np.linspace(1, zoom, 8)], axis=0))


def _gaussian_blur(images: Floats, deviation: float, _: Generator) -> Floats:
    return np.asarray(ndimage.gaussian_filter(images, deviation * _scale(images), axes=(1, 2)))


def _ghosting(images: Floats, reach: float, random: Generator) -> Floats:
    """A double exposure."""
    angles = random.uniform(0, 2 * np.pi, (len(images), 1, 1))
    offsets = reach * _scale(images) * np.stack([np.sin(angles), np.cos(angles)])
    return np.asarray((images + _displace(images, offsets, order=0)) / 2)


def _snow(images: Floats, share: float, random: Generator) -> Floats:
    flakes = (_texture(images, 0.4, random) > 2.6 - 8 * share).astype(np.float32)
    angles = random.uniform(np.pi / 4, 3 * np.pi / 4, len(images))
    glare = np.maximum(images, 1.5 * images.mean(axis=3, keepdims=True) + 0.5)
    streaks = _convolve(flakes, _strokes(4 * _scale(images), angles))
    return np.asarray(images + 1.5 * share * (glare - images) + 0.8 * streaks)


def _frost(images: Floats, cover: float, random: Generator) -> Floats:
    veins = np.exp(-2.5 * np.abs(_clouds(images, 1.1, random)))
    ice = 0.45 + 0.4 * veins + 0.1 * _texture(images, 0.5, random)
    return (1 - 0.55 * cover) * images + cover * ice


def _fog(images: Floats, density: float, random: Generator) -> Floats:
    mist = (0.5 + 0.2 * _clouds(images, 1.8, random)).clip(0, 1)
    return np.asarray((images + density * mist) / (1 + density))


def _brightness(images: Floats, gain: float, _: Generator) -> Floats:
    value = images.max(axis=3, keepdims=True) + 1e-3
    return np.asarray((images + 1e-3) * np.minimum(value + gain, 1) / value)


def _spatter(images: Floats, amount: float, random: Generator) -> Floats:
    drops = (4 * (_texture(images, 0.7, random) - 2.2 + amount)).clip(0, 0.8)
    shade = random.uniform(0.1, 0.9, (len(images), 1, 1, 1))
    return np.asarray(images + drops * (shade - images))


def _contrast(images: Floats, kept: float, _: Generator) -> Floats:
    mean = images.mean(axis=(1, 2), keepdims=True)
    return np.asarray(mean + kept * (images - mean))


def _elastic_transform(images: Floats, reach: float, random: Generator) -> Floats:
    field = np.stack([_texture(images, 2.5, random)[..., 0] for _ in range(2)])
    return _displace(images, field * reach * _scale(images), order=1)


def _pixelate(images: Floats, kept: float, _: Generator) -> Floats:
    def coarsen(image: Image.Image) -> Image.Image:
        share = kept / max(1, _scale(images)) ** 0.5
        width, height = (max(1, int(side * share)) for side in image.size)
        small = image.resize((width, height), Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.BOX)

    return through_pillow(_to_bytes(images), coarsen) / np.float32(255)


def _jpeg_compression(images: Floats, quality: float, _: Generator) -> Floats:
    """Blocks are 8 pixels at any size, so a larger image needs a lower quality to suffer."""
    level = max(1, round(quality / max(1, _scale(images)) ** 0.8))
    return through_pillow(_to_bytes(images), lambda image: as_jpeg(image, level)) / np.float32(255)


def _saturate(images: Floats, factor: float, _: Generator) -> Floats:
    """Grey images have no colour to stretch, so their tones are bent instead."""
    if images.shape[3] == 1:
        return np.asarray(images ** (factor**-0.5))
    value = images.max(axis=3, keepdims=True)
    most = value / (value - images.min(axis=3, keepdims=True) + 1e-6)
    return np.asarray(value + np.minimum(factor, most) * (images - value))


def _posterize(images: Floats, levels: float, _: Generator) -> Floats:
    return np.asarray((images * (levels - 1)).round() / (levels - 1))


KINDS = {
    "gaussian_noise": Kind("noise", _gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.1)),
    "shot_noise": Kind("noise", _shot_noise, (500, 250, 100, 75, 50)),
    "impulse_noise": Kind("noise", _impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "speckle_noise": Kind("noise", _speckle_noise, (0.06, 0.1, 0.12, 0.16, 0.2)),
    "blotches": Kind("noise", _blotches, (0.03, 0.05, 0.07, 0.1, 0.13)),
    "defocus_blur": Kind("blur", _defocus_blur, (0.65, 0.8, 1, 1.3, 1.7)),
    "glass_blur": Kind("blur", _glass_blur, (0.6, 0.75, 0.9, 1.2, 1.6)),
    "motion_blur": Kind("blur", _motion_blur, (2, 3, 4, 5, 6)),
    "zoom_blur": Kind("blur", _zoom_blur, (1.06, 1.11, 1.16, 1.21, 1.26)),
    "gaussian_blur": Kind("blur", _gaussian_blur, (0.4, 0.6, 0.7, 0.8, 1)),
    "ghosting": Kind("blur", _ghosting, (1, 1.5, 2, 2.5, 3)),
    "snow": Kind("weather", _snow, (0.04, 0.08, 0.11, 0.14, 0.18)),
    "frost": Kind("weather", _frost, (0.2, 0.3, 0.4, 0.5, 0.6)),
    "fog": Kind("weather", _fog, (0.2, 0.5, 0.75, 1, 1.5)),
    "brightness": Kind("weather", _brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "spatter": Kind("weather", _spatter, (0.2, 0.5, 0.75, 1, 1.25)),
    "contrast": Kind("digital", _contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "elastic_transform": Kind("digital", _elastic_transform, (0.3, 0.5, 0.7, 0.9, 1.2)),
    "pixelate": Kind("digital", _pixelate, (0.95, 0.9, 0.85, 0.75, 0.65)),
    "jpeg_compression": Kind("digital", _jpeg_compression, (80, 65, 58, 50, 40)),
    "saturate": Kind("digital", _saturate, (0.3, 0.1, 2, 5, 20)),
    "posterize": Kind("digital", _posterize, (12, 8, 6, 5, 4)),
}

# All that a fit sees: the four that CIFAR-C sets aside for tuning, and three that it does not have.
TUNING_KINDS = (
    *("speckle_noise", "gaussian_blur", "spatter", "saturate"),
    *("blotches", "ghosting", "posterize"),
)


def through_pillow(pixels: Pixels, change: Callable[[Image.Image], Image.Image]) -> Pixels:
    """`change` must keep an image's size and mode."""
    planes = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    changed = [np.asarray(change(Image.fromarray(plane))) for plane in planes]
    return np.stack(changed).reshape(pixels.shape)


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file, formats=["JPEG"])


def _to_bytes(images: Floats) -> Pixels:
    return np.asarray((images.clip(0, 1) * 255).round(), np.uint8)


def _scale(images: Floats) -> float:
    return float(min(images.shape[1:3]) / 32)


def _convolve(images: Floats, kernels: Floats) -> Floats:
    """With one odd, square kernel (1, S, S) or one for each image, scaled to a sum of 1."""
    margin = (kernels.shape[1] // 2,) * 2
    padded = np.pad(images, [(0, 0), margin, margin, (0, 0)], mode="symmetric")
    weights = (kernels / kernels.sum(axis=(1, 2), keepdims=True)).astype(np.float32)
    return np.asarray(signal.fftconvolve(padded, weights[..., None], "valid", axes=(1, 2)))


def _strokes(length: float, angles: Floats) -> Floats:
    """(N, S, S): a centred line at each angle."""
    offsets = np.arange(-np.ceil(length / 2), np.ceil(length / 2) + 1)
    turned = (offsets + 1j * offsets[:, None]) * np.exp(1j * angles)[:, None, None]
    along, across = np.abs(turned.real), np.abs(turned.imag)
    return np.asarray((1 - across).clip(0, 1) * (length / 2 + 0.5 - along).clip(0, 1))


def _zoom_matrix(side: int, factor: float) -> Floats:
    """(side, side): linear interpolation that enlarges about the centre."""
    positions = np.arange(side, dtype=np.float32)
    sources = (positions - positions.mean()) / np.float32(factor) + positions.mean()
    return np.asarray((1 - np.abs(sources[:, None] - positions)).clip(0, 1))


def _displace(images: Floats, offsets: Floats, order: Literal[0, 1]) -> Floats:
    """Takes each pixel from `offsets` (2, N, height, width) away."""
    sources = np.indices(images.shape[1:3])[:, None] + offsets
    moved = np.empty_like(images)
    for row, channel in np.ndindex(len(images), images.shape[3]):
        plane = images[row, :, :, channel]
        moved[row, :, :, channel] = ndimage.map_coordinates(
            plane, sources[:, row], order=order, mode="nearest"
        )
    return moved


def _texture(images: Floats, grain: float, random: Generator) -> Floats:
    """(N, height, width, 1): smooth noise with a deviation of 1."""
    noise = random.standard_normal((*images.shape[:3], 1), np.float32)
    smooth = _gaussian_blur(noise, grain, random)
    return np.asarray(smooth / smooth.std(axis=(1, 2), keepdims=True).clip(min=1e-9))


def _clouds(images: Floats, smoothness: float, random: Generator) -> Floats:
    """(N, height, width, 1): noise whose amplitude falls with frequency, with a deviation of 1."""
    count, height, width, _ = images.shape
    frequency = np.hypot(fft.fftfreq(height)[:, None], fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    spectrum = fft.rfft2(random.standard_normal((count, height, width), np.float32))
    clouds = fft.irfft2(spectrum / frequency**smoothness, (height, width))[..., None]
    return np.asarray(clouds / clouds.std(axis=(1, 2), keepdims=True).clip(min=1e-9), np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class Altered(Sample):
    """It depends on its original's content alone, so its features are cached like any other's."""

    original: Sample
    change: Change

    def pixels(self, rule: DecodeRule) -> Pixels:
        random = np.random.default_rng(list(self.digest))
        return np.asarray(self.change(self.original.pixels(rule)[None], random)[0])


def corrupted(samples: Sequence[Sample]) -> list[Sample]:
    """Each under one of the tuning kinds, at any severity."""
    return [_altered(sample, "corrupted copy 0", _corrupt) for sample in samples]


def handled(samples: Sequence[Sample]) -> list[Sample]:
    """Each as it might arrive after being saved as a good JPEG, resized, or both."""
    return [_altered(sample, "handled", _handle) for sample in samples]


def outliers(samples: Sequence[Sample]) -> list[Sample]:
    """Stand-ins for foreign images: each keeps its textures, and seldom shows its class."""
    return [_altered(sample, "outlier", _scramble) for sample in samples]


def _altered(sample: Sample, name: str, change: Change) -> Sample:
    digest = hashlib.sha256(f"{VERSION}/{name}/".encode() + sample.digest).digest()
    return Altered(sample.source, sample.label, digest, sample.group_keys, sample, change)


def _corrupt(pixels: Pixels, random: Generator) -> Pixels:
    kind, severity = str(random.choice(TUNING_KINDS)), int(random.choice(SEVERITIES))
    return corrupt(pixels, kind, severity, int(random.integers(2**32)))


def _handle(pixels: Pixels, random: Generator) -> Pixels:
    save = partial(as_jpeg, quality=int(random.integers(85, 101)))
    resize = partial(_there_and_back, factor=random.uniform(1.5, 4), random=random)
    steps: list[list[Callable[[Image.Image], Image.Image]]] = [[save], [resize], [resize, save]]
    for step in steps[random.choice(3, p=[0.45, 0.45, 0.1])]:
        pixels = through_pillow(pixels, step)
    return pixels


def _there_and_back(image: Image.Image, factor: float, random: Generator) -> Image.Image:
    up, down = (_FILTERS[i] for i in random.integers(len(_FILTERS), size=2))
    larger = image.resize((round(image.width * factor), round(image.height * factor)), up)
    return larger.resize(image.size, down)


def _scramble(pixels: Pixels, random: Generator) -> Pixels:
    """A corner enlarged, or the image turned over, or that with its quarters swapped."""
    _, height, width, _ = pixels.shape
    way = random.choice(["corner", "turned", "quartered"])
    if way == "corner":
        left, top = 0.55 * random.integers(2, size=2) * (width, height)
        box = (left, top, left + 0.44 * width, top + 0.44 * height)
        return through_pillow(pixels, lambda image: image.resize(image.size, box=box))
    turned = np.rot90(pixels, int(random.integers(1, 4)) if height == width else 2, axes=(1, 2))
    return turned if way == "turned" else np.roll(turned, (height // 2, width // 2), axis=(1, 2))
