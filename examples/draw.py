"""Draws the example images beside this file, white on black as MNIST's digits are."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.interpolate import make_interp_spline

Stroke = list[tuple[float, float]]  # Points on a 28×28 canvas, joined by a smooth curve.

DRAWINGS: dict[str, list[Stroke]] = {
    "seven": [[(7, 9), (13, 8.5), (20, 8)], [(20, 8), (15.5, 16), (12, 24.5)]],
    "four-or-nine": [
        [(13.75, 6.6), (10.5, 9), (8.5, 13), (10.5, 15.5), (17.5, 13.5)],
        [(18.5, 6.5), (17, 15), (15, 24)],
    ],
    "house": [
        [(3, 13), (14, 3)],
        [(14, 3), (25, 13)],
        [(3, 13), (25, 13)],
        [(5, 13), (5, 25)],
        [(23, 13), (23, 25)],
        [(5, 25), (23, 25)],
        [(14, 19), (14, 25)],
    ],
}


def along(stroke: Stroke, points: int) -> NDArray[np.float64]:
    curve = make_interp_spline(np.linspace(0, 1, len(stroke)), stroke, min(3, len(stroke) - 1))
    return curve(np.linspace(0, 1, points))


def draw(strokes: list[Stroke], zoom: int = 16) -> Image.Image:
    canvas = Image.new("L", (28 * zoom, 28 * zoom))
    pen = ImageDraw.Draw(canvas)
    for stroke in strokes:
        for x, y in along(stroke, 200) * zoom:
            pen.circle((x, y), 1.2 * zoom, fill=255)
    return canvas.reduce(zoom)


if __name__ == "__main__":
    for name, strokes in DRAWINGS.items():
        draw(strokes).save(Path(__file__).with_name(f"{name}.png"))
