"""The published CIFAR-10-C and CIFAR-100-C: `labels.npy`, and a `KIND.npy` for each kind.

Each file holds CIFAR's test images five times over, from the mildest severity to the worst.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from service.core.arrays import Integers
from service.core.images import to_pixels
from service.core.manifest import Manifest
from training.data.corruptions import SEVERITIES
from training.data.files import class_name
from training.data.samples import chunks, natural_order
from training.errors import DataError
from training.evaluation.robustness import Batch, Corrupted
from training.evaluation.scores import batch_size
from training.evaluation.selection import Selection
from training.progress import track

_LABELS = "labels.npy"
_UNMATCHED = (
    "The CIFAR-C images are copies of CIFAR's test images. They could not be matched with the "
    "data's, so any whose original the fit used for validation or calibration were scored too."
)


def read_cifar_c(
    folder: Path, manifest: Manifest, selection: Selection, count: int | None
) -> Corrupted:
    """The files are checked now, and read only as they are scored."""
    labels = _read_labels(folder / _LABELS, manifest.classes)
    paths = [path for path in sorted(folder.glob("[!.]*.npy")) if path.name != _LABELS]
    if not paths:
        raise DataError(f"{folder} has no file of images, such as fog.npy, beside {_LABELS}.")
    for path in paths:
        _open_images(path, len(labels))
    fair = _fair_rows([manifest.classes[label] for label in labels], selection)
    rows = (list(range(len(labels))) if fair is None else fair)[:count]
    rule = manifest.decode

    def batches() -> Iterator[Batch]:
        for path, severity in track(list(product(paths, SEVERITIES)), "Scoring CIFAR-C"):
            images = _open_images(path, len(labels))[severity - 1]
            for some in map(list, chunks(rows, batch_size(rule))):
                pixels = np.stack([to_pixels(Image.fromarray(x), rule) for x in images[some]])
                yield Batch(class_name(path.stem), severity, pixels, labels[some])

    return Corrupted(batches(), published=True, doubts=[_UNMATCHED] * (fair is None))


def _read_labels(path: Path, classes: list[str]) -> Integers:
    """CIFAR numbers its classes in the order of their names, and a bundle need not."""
    numbers = _open(path).ravel()
    repeats = len(SEVERITIES)
    once = numbers[: len(numbers) // repeats]
    if numbers.dtype.kind not in "iu" or not np.array_equal(numbers, np.tile(once, repeats)):
        raise DataError(f"{path} is not CIFAR-C's: it must hold the same labels five times over.")
    if not np.array_equal(found := np.unique(once), np.arange(len(classes))):
        raise DataError(
            f"{path} must number the model's {len(classes)} classes from 0, and it has "
            f"{len(found)} labels, {found[:5].tolist()}…. Is it for the other CIFAR?"
        )
    return np.take([classes.index(name) for name in natural_order(classes)], once)


def _fair_rows(names: list[str], selection: Selection) -> list[int] | None:
    """The rows whose originals were selected, if the data has them in CIFAR's own order."""
    originals = selection.dataset.test or selection.dataset.train
    if [sample.label for sample in originals] != names:
        return None
    rows = {sample: row for row, sample in enumerate(originals)}
    return [rows[sample] for sample in selection.samples if sample in rows] or None


def _open_images(path: Path, each: int) -> NDArray[np.uint8]:
    """(severities, each, height, width, 3)."""
    images = _open(path)
    rows = len(SEVERITIES) * each
    if images.dtype != np.uint8 or images.shape[::3] != (rows, 3) or images.ndim != 4:
        raise DataError(
            f"{path} is {images.dtype} of shape {images.shape}. To match {_LABELS} it must be "
            f"uint8 of shape ({rows}, H, W, 3)."
        )
    return images.reshape(len(SEVERITIES), each, *images.shape[1:])


def _open(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. --cifar-c takes the folder "
            "that CIFAR-10-C.tar or CIFAR-100-C.tar unpacks to."
        ) from error
