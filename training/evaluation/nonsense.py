"""Images that are foreign to any model, so that every report has some."""

from collections.abc import Iterator

import numpy as np

from service.core.arrays import Pixels
from service.core.images import DecodeRule


def blank_images(count: int, rule: DecodeRule, random: np.random.Generator) -> Iterator[Pixels]:
    """Greys from black to white and, where the model sees colour, as many random colours."""
    greys = count if rule.channels == 1 else count // 2
    for level in np.linspace(0, 255, greys).round():
        yield np.full(rule.shape, level, np.uint8)
    for colour in random.integers(0, 256, (count - greys, rule.channels)):
        yield np.full(rule.shape, colour, np.uint8)


def noise_images(count: int, rule: DecodeRule, random: np.random.Generator) -> Iterator[Pixels]:
    """Uniform and Gaussian, in turn."""
    for number in range(count):
        if number % 2:
            yield random.normal(128, 64, rule.shape).clip(0, 255).astype(np.uint8)
        else:
            yield random.integers(0, 256, rule.shape, np.uint8)
