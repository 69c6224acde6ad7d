"""The size at which an inspection sees its frames, and the tiles that they are cut into."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from demur.data.samples import Sample, spread
from demur.errors import DataError
from demur.images.decoding import Rectangle, Size, frame_size

BUDGET = 280  # The side of a square with as many pixels as a frame gets.
LEAST_SIDE = 0.45  # Of the budget's side. A long strip keeps so much of its short side,
MOST_AREA = 4  # as long as it stays within so many budgets.
MOST_ENLARGEMENT = 2
TILE_SIDE = 448  # At most. Attention costs the square of a tile's area.
MAX_PIXELS = 2048**2

_FRAMES_READ = 200


class Side(NamedTuple):
    tiles: int
    tile: int  # In pixels.

    @property
    def pixels(self) -> int:
        return self.tiles * self.tile


class Tiling(NamedTuple):
    down: Side
    across: Side

    def __str__(self) -> str:
        tiles = self.down.tiles * self.across.tiles
        size = f"{self.across.pixels} × {self.down.pixels} pixels"
        return f"{size}, in {tiles} tiles" if tiles > 1 else size


def usual_frame(samples: Sequence[Sample], region: Rectangle | None) -> Size:
    """Of the median shape and area. A `region` is one place only if they all have that size."""
    sizes = [frame_size(sample.source) for sample in spread(samples, _FRAMES_READ)]
    if region:
        (x, y, width, height), (frame, *others) = region, sorted({*sizes})
        if others:
            raise DataError(
                f"--region needs frames of one size, and there are {frame} and {others[0]}."
            )
        if frame[0] < x + width or frame[1] < y + height:
            raise DataError(
                f"--region X,Y,WIDTH,HEIGHT ends at {x + width},{y + height}, outside a frame of "
                f"{frame[0]} × {frame[1]} pixels."
            )
        return frame
    area, ratio = median(w * h for w, h in sizes), median(w / h for w, h in sizes)
    return math.ceil(math.sqrt(area * ratio)), math.ceil(math.sqrt(area / ratio))


def plan_tiles(frame: Size, size: Sequence[int] | None, stride: int) -> Tiling:
    """`size` is the side of the budget, or a height and a width. Tiles hold whole patches."""
    width, height = frame
    if size and len(size) == 2:
        scale, (height, width) = 1.0, size
    else:
        budget = size[0] if size else BUDGET
        even = budget / math.sqrt(width * height)
        scale = min(max(even, LEAST_SIDE * budget / min(frame)), math.sqrt(MOST_AREA) * even)
        scale = scale if size else min(scale, MOST_ENLARGEMENT)
    tiling = Tiling(_cut(scale * height, stride), _cut(scale * width, stride))
    sides = [side.pixels for side in tiling]
    if math.prod(sides) > MAX_PIXELS or max(sides) > 8192:
        raise DataError(
            f"--size would give {tiling}, and the limit is {MAX_PIXELS:,} pixels with no side "
            "over 8,192. Give a smaller one, with --region for the part that matters."
        )
    return tiling


def _cut(pixels: float, stride: int) -> Side:
    patches = max(2, round(pixels / stride))
    tiles = math.ceil(patches / (TILE_SIDE // stride))
    return Side(tiles, stride * round(patches / tiles))
