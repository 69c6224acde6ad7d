"""What happens to an image before a classifier sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from service.core.arrays import Floats, Pixels
from service.core.images import FORMATS, DecodeRule
from training.data.samples import Sample, load_pixels, spread
from training.errors import BackboneError
from training.options import FitOptions

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

_THUMBNAIL = DecodeRule(width=32, height=32, channels=3)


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


def overridden(rule: DecodeRule, options: FitOptions, samples: Sequence[Sample]) -> DecodeRule:
    height, width = options.input_size or (rule.height, rule.width)
    return DecodeRule(
        width=width,
        height=height,
        channels=rule.channels,
        crop=None if options.whole_frame else options.crop or rule.crop,
        interpolation=options.interpolation or rule.interpolation,
        background=_data_background(samples),
    )


def data_size(samples: Sequence[Sample]) -> tuple[int, int]:
    """The height and width that all images share, if they are small enough to be a model's."""
    sizes = {_size(sample) for sample in spread(samples, 50)}
    if len(sizes) > 1 or max(*next(iter(sizes))) > 600:
        raise BackboneError(
            "The model does not state its input size, and the images do not show it. Give --size."
        )
    return sizes.pop()


def data_channels(samples: Sequence[Sample]) -> Literal[1, 3]:
    thumbnails = load_pixels(spread(samples, 200), _THUMBNAIL)
    return 1 if np.ptp(thumbnails, axis=3).max() <= 2 else 3


def _data_background(samples: Sequence[Sample]) -> Literal["white", "black"]:
    """Black for data such as MNIST, whose corners are black; otherwise white."""
    corners = load_pixels(spread(samples, 50), _THUMBNAIL)[:, ::31, ::31]
    return "black" if np.median(corners) < 16 else "white"


def data_statistics(samples: Sequence[Sample], rule: DecodeRule) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation."""
    count = max(50, 2_000_000 // (rule.width * rule.height))
    values = load_pixels(spread(samples, count), rule).reshape(-1, rule.channels) / 255
    return values.mean(axis=0).round(4).tolist(), values.std(axis=0).clip(0.01).round(4).tolist()


def _size(sample: Sample) -> tuple[int, int]:
    if isinstance(sample.source, np.ndarray):
        return sample.source.shape[0], sample.source.shape[1]
    with Image.open(sample.source, formats=FORMATS) as image:
        return image.height, image.width
