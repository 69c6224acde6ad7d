"""Data sets that come as arrays: `.npz` files, and the public ones that torchvision downloads."""

import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.service.core.errors import DataError, InputError, NormalisedError
from demur.service.core.images import channels_last, to_uint8
from demur.service.core.tensors import Pixels
from demur.training.data.samples import NO_LABEL, Dataset, Sample
from demur.training.options import PUBLIC_DATASETS
from demur.training.progress import warn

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


def _as_images(array: NDArray[Any], place: str) -> list[Pixels]:
    """By the rule for an array that is predicted on."""
    if array.ndim not in (3, 4) or array.size == 0:
        raise DataError(
            f"{place} has the shape {array.shape}. Images are (N, H, W), (N, H, W, C) or "
            "(N, C, H, W)."
        )
    if array.dtype == np.uint16 and array.max() <= 255:  # As 16-bit pixels, all would be black.
        warn(f"{place} is uint16 with 8-bit values. Make such an array uint8 to predict on it.")
        array = array.astype(np.uint8)
    elif array.dtype.kind in "iu" and array.max() == 1:
        warn(f"{place} holds whole numbers up to 1, which are all black. For 0…1, save floats.")
    try:
        return [channels_last(image) for image in to_uint8(array)]
    except NormalisedError as error:
        remedy = "Save them before any normalisation, and give that as --mean and --std."
        raise DataError(f"{place}: {error} {remedy}") from None
    except InputError as error:
        raise DataError(f"{place}: {error}") from None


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


def read_published(name: str, folder: Path) -> Dataset:
    return Dataset(
        name, _download_part(name, folder, "train"), test=_download_part(name, folder, "test")
    )


def _download_part(name: str, folder: Path, part: str) -> list[Sample]:
    from torchvision import datasets  # Takes a second, which other data need not pay.

    which = {"split": part} if name == "svhn" else {"train": part == "train"}
    try:
        data: Any = getattr(datasets, PUBLIC_DATASETS[name])(folder, download=True, **which)
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"Cannot download {name} into {folder}: {' '.join(str(error).split())[:200]}. "
            "Without a network, give --data a local copy."
        ) from error
    if name == "svhn":
        return array_samples(data.data.transpose(0, 2, 3, 1), [str(y) for y in data.labels])
    names = list("0123456789") if name == "mnist" else data.classes
    return array_samples(np.asarray(data.data), [names[y] for y in np.asarray(data.targets)])
