"""Draws the tutorials' images: `python examples/parts.py sort|plates|line`, into that folder.

They are generated, and each label is what the script drew. They are far easier than photographs.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

SIDE = 128
ZOOM = 2  # Drawn larger and then reduced, for smooth edges.
KINDS = ("bolt", "nut", "washer")
DEFECTS = ("scratch", "stain")
TINTS = {"nut": (255, 215, 110), "washer": (255, 150, 110)}  # Brass and copper. The rest is steel.

Random = np.random.Generator


def surface(random: Random, shade: float, grain: tuple[int, int]) -> Image.Image:
    coarse = random.normal(shade, 6, grain).clip(0, 255).astype(np.uint8)
    return (
        Image.fromarray(coarse).resize((SIDE * ZOOM,) * 2, Image.Resampling.BICUBIC).convert("RGB")
    )


def hardware(random: Random, kind: str, dim: bool = False) -> Image.Image:
    """One piece on a conveyor belt. `dim` is a second camera, which is darker and out of focus."""
    belt = surface(random, random.uniform(50, 80), (40, 40))
    mask = Image.new("L", belt.size)
    pen, middle, radius = ImageDraw.Draw(mask), SIDE * ZOOM / 2, random.uniform(40, 75)
    if kind == "bolt":
        left, right = middle - 1.2 * radius, middle + 1.2 * radius
        pen.rectangle((left, middle - radius / 2, left + radius / 2, middle + radius / 2), 255)
        pen.rectangle((left, middle - radius / 4, right, middle + radius / 4), 255)
    elif kind == "spring":
        for x in np.linspace(-radius, radius, 7):
            pen.ellipse((middle + x - 16, middle - 36, middle + x + 16, middle + 36), None, 255, 4)
    else:
        if kind == "nut":
            pen.regular_polygon((middle, middle, radius), 6, fill=255)
        else:
            pen.circle((middle, middle), radius * 0.92, 255)
        pen.circle((middle, middle), radius * random.uniform(0.35, 0.5), 0)
    x, y = random.uniform(-25, 25, 2)
    mask = mask.rotate(random.uniform(0, 360), translate=(x, y))
    metal = surface(random, random.uniform(170, 220), (8, 8))
    tint = Image.new("RGB", belt.size, TINTS.get(kind, "white"))
    belt.paste(ImageChops.multiply(metal, tint), mask=mask)
    for x, y in random.uniform(0, SIDE * ZOOM, (12, 2)):  # Crumbs of dirt.
        ImageDraw.Draw(belt).circle((x, y), random.uniform(2, 9), (110, 90, 60))
    if dim:
        belt = belt.filter(ImageFilter.GaussianBlur(7)).point(lambda value: value * 0.6)
    return belt.reduce(ZOOM)


def plate(random: Random, kind: str) -> Image.Image:
    """A plate of brushed metal, with a defect unless it is `good`."""
    image = surface(random, 160, (90, 5))
    pen, (x, y) = ImageDraw.Draw(image), random.uniform(50, SIDE * ZOOM - 50, 2)
    if kind == "scratch":
        pen.line((x, y - 25, x + random.uniform(-35, 35), y + 25), (90, 90, 90), 3)
    elif kind == "stain":
        pen.circle((x, y), random.uniform(6, 13), (150, 110, 70))
    return image.reduce(ZOOM)


def save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def draw_photos(root: Path, random: Random) -> None:
    for kind in KINDS:
        for number in range(60):
            save(hardware(random, kind), root / "photos" / kind / f"{number}.png")


def draw_sort(root: Path, random: Random) -> None:
    draw_photos(root, random)
    for kind in (*KINDS, "spring"):
        save(hardware(random, kind), root / "new" / f"{kind}.png")


def draw_plates(root: Path, random: Random) -> None:
    for number in range(80):
        save(plate(random, "good"), root / "good" / f"{number}.png")
    for kind in ("good", *DEFECTS):
        save(plate(random, kind), root / "new" / f"{kind}.png")
    for kind in DEFECTS:
        for number in range(15):
            save(plate(random, kind), root / "defects" / kind / f"{number}.png")


def draw_line(root: Path, random: Random) -> None:
    draw_photos(root, random)
    save(hardware(random, "nut"), root / "part.png")
    for number in range(120):
        kind = KINDS[number % len(KINDS)]
        save(hardware(random, kind, dim=True), root / "camera-2" / kind / f"{number}.png")


TUTORIALS = {"sort": draw_sort, "plates": draw_plates, "line": draw_line}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tutorial", choices=TUTORIALS)
    name = parser.parse_args().tutorial
    TUTORIALS[name](Path(name), np.random.default_rng(0))
