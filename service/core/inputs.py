"""An image in any of the forms that a program holds one in."""

import os
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from service.core.arrays import Pixels
from service.core.errors import InputError, NormalisedError
from service.core.images import DecodeRule, decode, loaded, to_pixels

_MOST_NORMALISED = 5  # No usual mean and deviation take a pixel further.
MAX_FILE_BYTES = 256 * 2**20  # A file is read whole, and a folder of photos may hold a film.


class Array(Protocol):
    """A NumPy array, or what converts to one, such as a torch tensor."""

    def __array__(self) -> NDArray[Any]: ...


Encoded: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
ImageLike: TypeAlias = Encoded | Image.Image | Array


def is_encoded(image: object) -> bool:
    return isinstance(image, str | os.PathLike | bytes | bytearray | memoryview)


def is_one_image(images: object) -> bool:
    """Iterating over one would give its letters, its bytes or its rows."""
    shape: tuple[int, ...] = getattr(images, "shape", ())
    is_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    return is_array or is_encoded(images) or isinstance(images, Image.Image)


def pixels_of(image: ImageLike, rule: DecodeRule) -> Pixels:
    """(height, width, channels). Any failure is an `InputError`."""
    if isinstance(image, str | os.PathLike):
        return decode(read_file(Path(image)), rule)
    if isinstance(image, bytes | bytearray | memoryview):
        return decode(bytes(image), rule)
    return to_pixels(as_image(image), rule)


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size <= MAX_FILE_BYTES:
            with path.open("rb") as file:
                return file.read() if path.is_file() else file.read(MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError("unreadable_file", f"The file cannot be read: {cause}.") from error
    raise InputError("body_too_large", f"The file has more than {MAX_FILE_BYTES:,} bytes.")


def as_image(image: object) -> Image.Image:
    """A PIL image or an array → a PIL image that is loaded and within the limits."""
    if isinstance(image, Image.Image):
        return loaded(image)
    if not hasattr(image, "__array__"):
        raise _unsupported(
            f"An image is a path, a file's bytes, a PIL image or an array, not {type(image)}."
        )
    try:
        array = np.asarray(image)
    except (TypeError, RuntimeError) as error:  # A tensor on a GPU, or one with a gradient.
        raise _unsupported(f"The image cannot be read as an array: {error}") from error
    return loaded(Image.fromarray(_as_bytes(_channels_last(array))))


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """(H, W), (H, W, C) or (C, H, W) → (H, W) or (H, W, C)."""
    planes = array
    if planes.ndim == 3 and planes.shape[0] <= 4 < planes.shape[2]:
        planes = planes.transpose(1, 2, 0)
    if planes.ndim == 3 and planes.shape[2] == 1:
        planes = planes[..., 0]
    if planes.size == 0 or planes.ndim < 2 or planes.shape[2:] not in ((), (2,), (3,), (4,)):
        raise _unsupported(
            f"The array has the shape {array.shape}. One image is (height, width), or has up to "
            "4 channels, first or last."
        )
    return planes


def _as_bytes(array: NDArray[Any]) -> Pixels:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return np.asarray(array >> 8, np.uint8)
    if array.dtype.kind not in "bf":
        raise _unsupported(
            f"The array is {array.dtype}. Pixels are uint8, uint16 or floats in 0…1."
        )
    low, high = float(array.min()), float(array.max())
    if 0 <= low <= high <= 255 and high > _MOST_NORMALISED:
        raise _unsupported(
            f"The array has floats up to {high:.3g}. Divide them by 255, or make them uint8."
        )
    if not -0.5 / 255 < low <= high < 1 + 0.5 / 255:
        raise NormalisedError(
            "unsupported_image",
            f"The values run from {low:.3g} to {high:.3g}, so the image looks normalised already. "
            "Demur resizes and normalises inside the model, and needs plain pixels: a PIL image, "
            "uint8, or floats in 0…1.",
        )
    return np.asarray(np.rint(array * 255.0), np.uint8)


def _unsupported(message: str) -> InputError:
    return InputError("unsupported_image", message)
