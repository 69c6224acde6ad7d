"""The images that a check runs on."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from service.core.arrays import Pixels
from service.core.bundle import Bundle
from service.core.errors import InputError
from service.core.images import DecodeRule
from service.core.inputs import pixels_of

COUNT = 128


def trial_pixels(bundle: Bundle, folder: Path | None) -> Pixels:
    """The folder's first images, or else blends of the bundle's probes, no two alike."""
    if folder:
        return _read(folder, bundle.manifest.decode)
    probes = bundle.calibration.probes.pixels
    shares = np.random.default_rng(0).dirichlet(np.ones(len(probes)), COUNT)
    return np.stack([np.tensordot(row, probes, axes=1).astype(np.uint8) for row in shares])


def _read(folder: Path, rule: DecodeRule) -> Pixels:
    images: list[Pixels] = []
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        with suppress(InputError):
            images.append(pixels_of(path, rule))
        if len(images) == COUNT:
            break
    if len(images) < 2:
        raise InputError("missing_image", f"--images: {folder} is no folder of two or more images.")
    return np.stack(images)
