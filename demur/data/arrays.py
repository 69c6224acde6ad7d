"""Data sets that come as arrays: `.npz` files, and the public ones that torchvision downloads."""

import hashlib
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from demur.data.options import PUBLIC_DATASETS
from demur.data.samples import MAX_IMAGES, Dataset, Sample
from demur.errors import DataError, InputError, NormalisedError
from demur.images.bit_depth import FULL_DEPTH, highest_value, to_uint8
from demur.images.decoding import channels_last
from demur.inference.devices import memory_limit
from demur.promises.evidence import NO_LABEL
from demur.tensors import Pixels
from demur.terminal import warn

_KEYS = {
    "train": [("x_train", "y_train"), ("train_images", "train_labels"),
              ("x", "y"), ("images", "labels")],
    "validation": [("x_val", "y_val"), ("x_valid", "y_valid"), ("val_images", "val_labels")],
    "test": [("x_test", "y_test"), ("test_images", "test_labels")],
}  # fmt: skip
_NAMES = {name for keys in _KEYS.values() for pair in keys for name in pair} | {"classes"}

MAX_ARRAY_BYTES = 32 * 2**30  # They are all held in memory.


def read_npz(path: Path, bit_depth: int = FULL_DEPTH) -> Dataset:
    arrays, unused = _load(path)
    images = [arrays[x] for keys in _KEYS.values() for x, _ in keys if x in arrays]
    if not images:
        raise DataError(
            f"{path} holds {sorted([*arrays, *unused])}. It needs `x` and `y`, or `x_train` and "
            "`y_train` with optional `x_val`, `y_val`, `x_test` and `y_test`."
        )
    if unused:
        warn(f"ignoring {unused} in {path}. Held-out images go in `x_val` and `x_test`.")
    highest = max((v for v in map(highest_value, images) if v is not None), default=None)
    if bit_depth == FULL_DEPTH and highest is not None and highest <= 255:  # All would be black.
        warn(f"{path} is uint16 with 8-bit values, and is read as with `demur fit --bit-depth 8`.")
        bit_depth = 8
    train, validation, test = (_read_part(path, arrays, keys, bit_depth) for keys in _KEYS.values())
    return Dataset(path.stem, train, validation, test, bit_depth, highest)


def _load(path: Path) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """The arrays that have a known name, and the names of the others."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {m.filename.removesuffix(".npy").lower(): m for m in archive.infolist()}
            known = {name: member for name, member in members.items() if name in _NAMES}
            _check_declared(path, [_declared(archive, member) for member in known.values()])
            arrays = {name: _array(archive, member) for name, member in known.items()}
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Damage shows in zipfile, zlib or NumPy's parser of headers.
        raise DataError(
            f"Cannot read {path} as a .npz of plain arrays; Python objects are never loaded. "
            f"Save it with numpy.savez. ({' '.join(str(error).split())[:200]})"
        ) from error
    return arrays, sorted(set(members) - _NAMES)


def _declared(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, int]:
    """An array's length and bytes, from its header."""
    with archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape[0] if shape else 1, math.prod(shape) * dtype.itemsize


def _check_declared(path: Path, arrays: Sequence[tuple[int, int]]) -> None:
    size, limit = sum(size for _, size in arrays), min(MAX_ARRAY_BYTES, memory_limit() or math.inf)
    if size > limit:
        raise DataError(
            f"{path} declares {size / 2**30:,.1f} GiB of arrays, and the limit is "
            f"{limit / 2**30:,.1f} GiB. Give a sample, or image files, which are read as needed."
        )
    if any(length > MAX_IMAGES for length, _ in arrays):
        raise DataError(f"{path} has more than {MAX_IMAGES:,} images. Give a sample of them.")


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)


def array_samples(images: Pixels | Sequence[Pixels], labels: Sequence[str]) -> list[Sample]:
    """Each image is (height, width) or (height, width, channels)."""
    digests = [hashlib.sha256(repr(x.shape).encode() + x.tobytes()).digest()[:16] for x in images]
    return [
        Sample(image, label, digest, frozenset([digest]))
        for image, label, digest in zip(images, labels, digests, strict=True)
    ]


def _read_part(
    path: Path, arrays: Mapping[str, NDArray[Any]], keys: list[tuple[str, str]], bit_depth: int
) -> list[Sample]:
    for x, y in keys:
        if x not in arrays:
            continue
        images = _as_images(arrays[x], bit_depth, f"`{x}` in {path}")
        if y not in arrays:
            return array_samples(images, [NO_LABEL] * len(images))
        labels = _as_labels(arrays[y], arrays.get("classes"), f"`{y}` in {path}")
        if len(images) != len(labels):
            raise DataError(f"{path} has {len(images)} images in `{x}`, {len(labels)} in `{y}`.")
        return array_samples(images, labels)
    return []


def _as_images(array: NDArray[Any], bit_depth: int, place: str) -> list[Pixels]:
    """By the rule for an array that is predicted on."""
    if array.ndim not in (3, 4) or array.size == 0:
        raise DataError(
            f"{place} has the shape {array.shape}. Images are (N, H, W), (N, H, W, C) or "
            "(N, C, H, W)."
        )
    if array.dtype.kind in "iu" and array.max() == 1:
        warn(f"{place} holds whole numbers up to 1, which are all black. For 0…1, save floats.")
    try:
        return [channels_last(image) for image in to_uint8(array, bit_depth)]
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
        return _as_names(array, place)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{place} is {array.dtype}. Labels are whole numbers or names.")
    if not (np.isfinite(array) & (array == np.floor(array * 1.0))).all():
        raise DataError(f"{place} holds fractions or NaN. Labels are whole numbers or names.")
    indices = array.astype(np.int64)
    if names is None:
        return [str(index) for index in indices]
    if indices.min() < 0 or indices.max() >= len(names):
        raise DataError(f"{place} has labels outside the {len(names)} names in `classes`.")
    return _as_names(names[indices], place)


def _as_names(array: NDArray[Any], place: str) -> list[str]:
    try:
        return list(
            (np.char.decode(array) if array.dtype.kind == "S" else array).astype(str).tolist()
        )
    except UnicodeError as error:
        raise DataError(f"The names of {place} are bytes that are not UTF-8: {error}.") from error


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
