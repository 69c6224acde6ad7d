"""Where a defect is: from an anomaly map to boxes in the pixels of the frame, and their drawing."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field
from scipy import ndimage

from demur.images.decoding import DecodeRule, Size
from demur.tensors import Floats

MAX_REGIONS = 5

_TOUCHING = np.ones((3, 3), bool)  # A slanting crack passes from corner to corner.
_COLOUR = (255, 200, 0)


class Region(BaseModel):
    """A box in the pixels of the image that was sent, once it is upright."""

    x: int = Field(description="Of its left edge.")
    y: int = Field(description="Of its top edge.")
    width: int = Field(description="The width of the box, in pixels.")
    height: int = Field(description="The height of the box, in pixels.")
    score: float = Field(description="Of its most unusual patch, on the scale of `ood_score`.")


def find_regions(anomaly_map: Floats, level: float, rule: DecodeRule, frame: Size) -> list[Region]:
    """The strongest first. Each peak at or past `level` gets a box down to half its height.

    A peak under half of the strongest gets none: a glaring defect raises the patches far around it.
    """
    left, top, right, bottom = rule.window(frame)
    inner = rule.placement(frame)
    rows, columns = anomaly_map.shape
    # The edges of the patches in the frame. Padding repeats the frame's edge, and so lies on it.
    xs = np.interp(np.linspace(0, rule.width, columns + 1), inner[::2], (left, right))
    ys = np.interp(np.linspace(0, rule.height, rows + 1), inner[1::2], (top, bottom))
    areas, count = ndimage.label(anomaly_map >= level / 2, _TOUCHING)
    peaks = np.asarray(ndimage.maximum(anomaly_map, areas, np.arange(1, count + 1)))
    regions, least = [], max(level, anomaly_map.max() / 2)
    for area in (each for each in np.argsort(-peaks)[:MAX_REGIONS] if peaks[each] >= least):
        down, across = np.nonzero((areas == area + 1) & (anomaly_map >= peaks[area] / 2))
        x, width = _span(xs[across.min()], xs[across.max() + 1], right)
        y, height = _span(ys[down.min()], ys[down.max() + 1], bottom)
        regions.append(Region(x=x, y=y, width=width, height=height, score=peaks[area]))
    return regions


def _span(start: float, end: float, limit: float) -> tuple[int, int]:
    first = min(math.floor(start), math.ceil(limit) - 1)
    return first, max(1, math.ceil(end) - first)


def draw_regions(picture: Image.Image, regions: Sequence[Region], frame: Size) -> Image.Image:
    """On a copy of a `picture` of the whole frame. Each line runs outside its box."""
    drawn, scale = picture.convert("RGB"), picture.width / frame[0]
    line = max(1, round(math.sqrt(picture.width * picture.height) / 250))
    for region in regions:
        corner = scale * np.array([region.x, region.y])
        opposite = corner + scale * np.array([region.width, region.height])
        box = [*(corner - line).clip(min=0), *np.minimum(opposite + line, drawn.size) - 1]
        ImageDraw.Draw(drawn).rectangle(box, outline=_COLOUR, width=line)
    return drawn
