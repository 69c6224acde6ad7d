"""Images made from the data's own: corrupted, harmlessly handled, or turned into outliers.

Each depends on its original's content alone, so its features are cached like the original's.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator
from PIL import Image

from service.core.arrays import Pixels
from service.core.images import DecodeRule
from training.data.corruptions import SEVERITIES, TUNING_KINDS, as_jpeg, corrupt, through_pillow
from training.data.samples import Sample

VERSION = 1  # Part of each digest: raise it when an alteration gives other pixels.

Change = Callable[[Pixels, Generator], Pixels]  # On a batch of one.

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


@dataclass(frozen=True, slots=True, eq=False)
class Altered(Sample):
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
    return [_altered(sample, "outlier", _estrange) for sample in samples]


def _altered(sample: Sample, name: str, change: Change) -> Sample:
    digest = hashlib.sha256(f"{VERSION}/{name}/".encode() + sample.digest).digest()
    return Altered(sample.source, sample.label, digest, sample.ties, sample, change)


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


def _estrange(pixels: Pixels, random: Generator) -> Pixels:
    """A corner enlarged, or the image turned over, or that with its quarters swapped."""
    _, height, width, _ = pixels.shape
    way = random.choice(["corner", "turned", "quartered"])
    if way == "corner":
        left, top = 0.55 * random.integers(2, size=2) * (width, height)
        box = (left, top, left + 0.44 * width, top + 0.44 * height)
        return through_pillow(pixels, lambda image: image.resize(image.size, box=box))
    turned = np.rot90(pixels, int(random.integers(1, 4)) if height == width else 2, axes=(1, 2))
    return turned if way == "turned" else np.roll(turned, (height // 2, width // 2), axis=(1, 2))
