"""Data sets that come as arrays: `.npz` files."""

import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from service.core.arrays import Pixels
from training.data.samples import NO_LABEL, Dataset, Sample
from training.errors import DataError
from training.progress import warn

_KEYS = {
    "train": [("x_train", "y_train"), ("train_images", "train_labels"),
              ("x", "y"), ("images", "labels")],
    "validation": [("x_val", "y_val"), ("x_valid", "y_valid"), ("val_images", "val_labels")],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}  # fmt: skip


def read_npz(path: Path) -> Dataset:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name.lower(): file[name] for name in file.files}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(
            f"Cannot read {path} as a .npz of plain arrays; Python objects are never loaded. "
            f"Save it with numpy.savez. ({error})"
        ) from error
    parts = {part: _read_part(path, arrays, keys) for part, keys in _KEYS.items()}
    if not any(parts.values()):
        raise DataError(
            f"{path} holds {sorted(arrays)}. It needs `x` and `y`, or `x_train` and `y_train` "
            "with optional `x_val`, `y_val`, `x_test` and `y_test`."
        )
    used = {name for keys in _KEYS.values() for pair in keys for name in pair} | {"classes"}
    if unused := sorted(set(arrays) - used):
        warn(f"ignoring {unused} in {path}. Held-out images go in `x_val` and `x_test`.")
    return Dataset(path.stem, **parts)


def array_samples(images: Pixels | Sequence[Pixels], labels: Sequence[str]) -> list[Sample]:
    """Each image is (height, width) or (height, width, channels)."""
    digests = [hashlib.sha256(repr(x.shape).encode() + x.tobytes()).digest()[:16] for x in images]
    return [
        Sample(image, label, digest, frozenset([digest]))
        for image, label, digest in zip(images, labels, digests, strict=True)
    ]


def _read_part(
    path: Path, arrays: Mapping[str, NDArray[Any]], keys: list[tuple[str, str]]
) -> list[Sample]:
    for x, y in keys:
        if x not in arrays:
            continue
        images = _as_images(arrays[x], f"`{x}` in {path}")
        if y not in arrays:
            return array_samples(images, [NO_LABEL] * len(images))
        labels = _as_labels(arrays[y], arrays.get("classes"), f"`{y}` in {path}")
        if len(images) != len(labels):
            raise DataError(f"{path} has {len(images)} images in `{x}`, {len(labels)} in `{y}`.")
        return array_samples(images, labels)
    return []


def _as_images(array: NDArray[Any], place: str) -> Pixels:
    if array.ndim == 4 and array.shape[1] in (1, 3) and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    is_images = array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (3, 4))
    if not is_images or array.size == 0 or array.dtype.kind not in "biuf":
        raise DataError(
            f"{place} is {array.dtype} of shape {array.shape}. Images are numbers of shape "
            "(N, H, W), (N, H, W, C) or (N, C, H, W)."
        )
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    if array.dtype == np.uint16 and high > 255:
        return np.asarray(array >> 8, np.uint8)
    if not 0 <= low <= high <= 255:
        raise DataError(
            f"{place} runs from {low:g} to {high:g}. Pixels must lie in 0…1 or 0…255: save them "
            "before any normalisation, and give that as --mean and --std."
        )
    return np.asarray(np.rint(array * 255.0 if high <= 1 else array), np.uint8)


def _as_labels(array: NDArray[Any], names: NDArray[Any] | None, place: str) -> list[str]:
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1:
        raise DataError(f"{place} has shape {array.shape}. Give one label an image, or one-hot.")
    if array.dtype.kind in "SU":
        return list(array.astype(str).tolist())
    if not (np.isfinite(array) & (array == np.floor(array * 1.0))).all():
        raise DataError(f"{place} holds fractions or NaN. Labels are whole numbers or names.")
    indices = array.astype(np.int64)
    if names is None:
        return [str(index) for index in indices]
    if indices.min() < 0 or indices.max() >= len(names):
        raise DataError(f"{place} has labels outside the {len(names)} names in `classes`.")
    return list(names.astype(str)[indices].tolist())
