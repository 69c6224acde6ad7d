"""A 12-megapixel JPEG to 224 pixels: Demur's decoder, beside libvips and TurboJPEG. In CPU time."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyvips
import simplejpeg
from PIL import Image

from demur.images.decoding import DecodeRule, decode
from tests.harness.files import saved

SIZE, SIDE, ROUNDS = (4032, 3024), 224, 30


def as_from_a_phone(photograph: Path) -> bytes:
    """Enlarged, with the noise of a sensor, which is most of such a file."""
    with Image.open(photograph) as image:
        large = np.asarray(image.convert("RGB").resize(SIZE, Image.Resampling.BICUBIC))
    noisy = large + np.random.default_rng(0).normal(0, 4, (*large.shape[:2], 1))
    return saved(Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), "JPEG", quality=92)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", type=Path)
    file = as_from_a_phone(parser.parse_args().photograph)
    rule = DecodeRule(width=SIDE, height=SIDE, channels=3, interpolation="bicubic")
    pyvips.cache_set_max(0)

    def turbo() -> object:
        pixels = simplejpeg.decode_jpeg(file, min_height=2 * SIDE, min_width=2 * SIDE)
        return Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BICUBIC)

    decoders: dict[str, Callable[[], object]] = {
        "Demur": lambda: decode(file, rule),
        "libvips": lambda: pyvips.Image.thumbnail_buffer(file, SIDE, size="force").numpy(),
        "TurboJPEG": turbo,
    }
    seconds: dict[str, list[float]] = {name: [] for name in decoders}
    for name in [*decoders] * ROUNDS:
        started = time.process_time()
        decoders[name]()
        seconds[name].append(time.process_time() - started)
    print(
        f"{len(file) / 1e6:.1f} MB:", {n: f"{1e3 * median(s):.1f} ms" for n, s in seconds.items()}
    )


if __name__ == "__main__":
    main()
