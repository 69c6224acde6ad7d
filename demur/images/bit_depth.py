"""Brings the values of a file or an array to eight bits, whatever it holds them in."""

import io
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin
from pydantic import Field

from demur.errors import InputError, NormalisedError
from demur.tensors import Pixels

FULL_DEPTH = 16
BitDepth = Annotated[int, Field(ge=8, le=FULL_DEPTH)]  # The low bits that 16-bit values use.

_Tag = ExifTags.Base
_WHITE_IS_ZERO, _PLANAR, _SIGNED = 0, 2, 2
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
_SHALLOW_GREY = {"L;2": 85, "L;4": 17}  # What Pillow multiplies such a PNG's values by.

_MOST_NORMALISED = 5  # No usual mean and deviation take a pixel further.


def eight_bit(image: Image.Image, bit_depth: int) -> Image.Image:
    """The image, loaded. It is best given unloaded, since Pillow then forgets how it was stored."""
    _refuse_unknown_range(image)
    _read_planes_as_16_bits(image)
    key = image.info.get("transparency")
    if _is_16_bit_grey(image):
        bits = _own_depth(image) or bit_depth
        return _reduced(np.asarray(image), bits, image)
    if is_16_bit_colour(image) and (bit_depth < FULL_DEPTH or key is not None):
        values = _both_bytes(image)
        image.load()
        return _reduced(values, bit_depth, image)
    scale = _SHALLOW_GREY.get(_raw_mode(image))
    image.load()
    if scale and key is not None and key * scale <= 255:  # Pillow scales all values but this one.
        image.info["transparency"] = key * scale
    return image


def highest_value(image: object) -> int | None:
    """Of an unloaded image or an array that has 16 bits and does not say how many it uses."""
    if not isinstance(image, Image.Image):
        is_deep = str(getattr(image, "dtype", "")).endswith(("uint16", "u2"))
        return int(np.asarray(image).max(initial=0)) if is_deep else None
    if _is_16_bit_grey(image) and not _own_depth(image):
        return int(np.asarray(image).max())
    _read_planes_as_16_bits(image)
    if is_16_bit_colour(image) and not _is_planar_and_compressed(image):
        return int(_both_bytes(image)[..., :3].max())
    return None


def is_16_bit_colour(image: Image.Image) -> bool:
    """Pillow opens one as 8-bit, and keeps each value's high byte."""
    return image.mode in ("RGB", "RGBA") and _raw_mode(image)[-3:] in _OTHER_BYTE


def _is_16_bit_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _own_depth(image: Image.Image) -> int | None:
    """A TIFF may pack 12 bits. Pillow scales a PGM that states a lower maximum to 16."""
    if _tag(image, _Tag.BitsPerSample) == (12,):
        return 12
    is_scaled = image.format == "PPM" and _raw_mode(image) != "I;16B"
    return FULL_DEPTH if is_scaled else None


def _refuse_unknown_range(image: Image.Image) -> None:
    is_signed = _SIGNED in (_tag(image, _Tag.SampleFormat) or ())
    if is_signed or (image.mode in ("I", "F") and not _is_16_bit_grey(image)):
        raise _unsupported(
            "The image has 32-bit, signed or floating-point pixels, whose range is unknown. "
            "Save it with 8 or 16 unsigned bits a channel."
        )


def _reduced(values: NDArray[Any], bits: int, source: Image.Image) -> Image.Image:
    colours = values[..., :3] if values.ndim == 3 else values
    pixels = _high_bits(colours, bits)
    is_negative = _tag(source, _Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    image = Image.fromarray(255 - pixels if is_negative else pixels)
    image.info = dict(source.info)
    if (key := image.info.pop("transparency", None)) is not None:
        image.putalpha(Image.fromarray(np.atleast_3d(colours != key).any(axis=2)))
    elif source.mode == "RGBA":
        image.putalpha(source.getchannel("A"))
    return image


def _high_bits(values: NDArray[Any], bits: int) -> Pixels:
    if bits < FULL_DEPTH and (highest := int(values.max())) >> bits:
        raise _unsupported(
            f"The image has values up to {highest:,}, and the model takes 16-bit images to use "
            f"{bits} bits (--bit-depth), which end at {2**bits - 1:,}."
        )
    return np.asarray(values >> (bits - 8), np.uint8)


def _both_bytes(image: Image.Image) -> NDArray[np.uint16]:
    """Read in the other byte order, a file gives its low bytes."""
    if _is_planar_and_compressed(image):
        raise _unsupported(
            "The TIFF has compressed 16-bit colour planes, whose low bits cannot be read. Save it "
            "interleaved or uncompressed."
        )
    assert isinstance(image, ImageFile.ImageFile)
    assert image.fp is not None
    image.fp.seek(0)
    data = image.fp.read()
    high, low = (type(image)(io.BytesIO(data), "") for _ in range(2))
    high.tile = list(image.tile)
    low.tile = _with_raw_modes(image, lambda mode: mode[:-3] + _OTHER_BYTE[mode[-3:]])
    return np.asarray(np.asarray(high, np.uint16) << 8 | np.asarray(low), np.uint16)


def _read_planes_as_16_bits(image: Image.Image) -> None:
    """Pillow takes the uncompressed planes of any TIFF for 8-bit ones."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or len(_raw_mode(image)) != 1:
        return
    if 16 in image.tag_v2.get(_Tag.BitsPerSample, ()):
        if image.mode not in ("RGB", "RGBA"):
            raise _unsupported(f"The TIFF has 16-bit {image.mode} planes. Save it interleaved.")
        order = "L" if image.tag_v2.prefix == b"II" else "B"
        image.tile = _with_raw_modes(image, lambda band: f"{band};16{order}")


def _is_planar_and_compressed(image: Image.Image) -> bool:
    is_planar: bool = _tag(image, _Tag.PlanarConfiguration) == _PLANAR
    return is_planar and image.info["compression"] != "raw"


def _tag(image: Image.Image, tag: int) -> Any:
    return image.tag_v2.get(tag) if isinstance(image, TiffImagePlugin.TiffImageFile) else None


def _raw_mode(image: Image.Image) -> str:
    """Pillow's name for the way that an unloaded PNG, TIFF or PGM stores its values."""
    if image.format not in ("PNG", "TIFF", "PPM") or not (tiles := getattr(image, "tile", None)):
        return ""
    arguments = tiles[0].args
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _with_raw_modes(image: ImageFile.ImageFile, change: Callable[[str], str]) -> list[Any]:
    def changed(arguments: Any) -> Any:
        is_bare = isinstance(arguments, str)
        return change(arguments) if is_bare else (change(arguments[0]), *arguments[1:])

    return [tile._replace(args=changed(tile.args)) for tile in image.tile]


def to_uint8(array: NDArray[Any], bit_depth: int = FULL_DEPTH) -> Pixels:
    """Of one image or a whole data set. Where the type leaves the range open, values show it."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return _high_bits(array, bit_depth)
    if array.dtype.kind not in "biuf":
        raise _unsupported(f"The array is {array.dtype}, and pixels are numbers.")
    low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "bf" and -0.5 / 255 < low <= high < 1 + 0.5 / 255:
        return np.asarray(np.rint(array * 255.0), np.uint8)
    if 0 <= low <= high <= 255 and (high > _MOST_NORMALISED or array.dtype.kind != "f"):
        return np.asarray(np.rint(array), np.uint8)
    if high > 255 and low >= 0:
        raise _unsupported(
            f"The array is {array.dtype} with values up to {high:.6g}, so its range is unknown. "
            "Pixels are uint8, uint16, other numbers in 0…255, or floats in 0…1."
        )
    raise NormalisedError(
        "unsupported_image",
        f"The values run from {low:.3g} to {high:.3g}, so the image looks normalised already. "
        "Demur resizes and normalises inside the model, and needs plain pixels: a PIL image, "
        "uint8, or floats in 0…1.",
    )


def _unsupported(message: str) -> InputError:
    return InputError("unsupported_image", message)
