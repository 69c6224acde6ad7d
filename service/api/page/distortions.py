"""What the page's sliders do to an image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from service.core.arrays import Pixels
from service.core.images import to_image


@dataclass(frozen=True)
class Distortion:
    rotation: float  # Degrees, clockwise.
    noise: float  # A standard deviation, on the scale from black at 0 to white at 1.

    def apply(self, pixels: Pixels, background: str) -> Pixels:
        """(height, width, channels) → the same. The noise has one pattern, so a slider glides."""
        turned = to_image(pixels).rotate(
            -self.rotation, Image.Resampling.BILINEAR, fillcolor=background
        )
        grain = np.random.default_rng(0).normal(0, 255 * self.noise, pixels.shape)
        noisy = np.asarray(turned).reshape(pixels.shape) + grain
        return np.asarray(noisy.round().clip(0, 255), np.uint8)
