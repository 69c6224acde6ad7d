"""The one way to pixels: from a file, a PIL image or an array to the model's input.

Fitting, evaluation, the command line and HTTP all decode here.
"""

import io
import logging
import math
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import (
    ExifTags,
    GifImagePlugin,
    Image,
    ImageCms,
    ImageFile,
    TiffImagePlugin,
)
from pillow_heif import register_heif_opener
from pydantic import BaseModel, ConfigDict, Field

from demur.service.core.errors import InputError, NormalisedError
from demur.service.core.files import read_file
from demur.service.core.tensors import Pixels

# Named one by one, because some of Pillow's other plug-ins start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 200
MAX_JPEG_SCANS = 50  # Encoders write about ten. Each is a pass over the whole image.
MAX_VALUES_IN_PYTHON = 1_000_000  # Pillow's Python decoders take about 2 s for as many.

Side = Annotated[int, Field(ge=1, le=8192)]
Interpolation = Literal["bilinear", "bicubic", "lanczos"]

register_heif_opener()

# Bytes a pixel that a codec needs beside Pillow's own copies, from measured peaks.
_CODEC_BYTES = {"WEBP": 10, "AVIF": 4, "TIFF": 4, "HEIF": 2}
_LARGEST_CACHED_PROFILE = 4 * 2**20

_UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_MAX_JPEG_SEGMENTS = 1000
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"

_MOST_NORMALISED = 5  # No usual mean and deviation take a pixel further.


class DecodeRule(BaseModel):
    """How any image becomes the model's input. A change to the pixels needs a new `version`."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    width: Side
    height: Side
    channels: Literal[1, 3]
    crop: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Null stretches the whole frame to the input size. A number takes the largest "
        "centred window of the input's shape and keeps that share of its side.",
    )
    interpolation: Interpolation = "bilinear"
    background: Literal["white", "black"] = Field(
        "white", description="What shows through transparent pixels."
    )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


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


def configure_decoders() -> None:
    """For a process of our own. They quote bad files, whose sender is told already."""
    Image.MAX_IMAGE_PIXELS = None  # `open_image` holds its own limit, which may be higher.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"PIL\.|pillow_heif\.")


@dataclass(frozen=True)
class OpenedImage:
    """An image whose header has passed the limits, and whose pixels are not yet decoded."""

    image: Image.Image
    rule: DecodeRule
    area: int  # The pixels that the file holds.

    @property
    def memory(self) -> int:
        """About the most bytes that `decode` will hold at once."""
        image = self.image
        copies = 14 if image.has_transparency_data else 9
        codec = _CODEC_BYTES.get(image.format or "", 0)
        if image.format in ("JPEG", "MPO"):  # Several scans keep every coefficient, at full size.
            codec = 2 * len(image.getbands())
        return copies * image.width * image.height + codec * self.area

    def decode(self) -> Pixels:
        self.image.load()
        return to_pixels(self.image, self.rule)


def decode(data: bytes, rule: DecodeRule, max_pixels: int = MAX_PIXELS) -> Pixels:
    """An image file's bytes → (height, width, channels)."""
    with open_image(data, rule, max_pixels) as opened:
        return opened.decode()


@contextmanager
def open_image(data: bytes, rule: DecodeRule, max_pixels: int) -> Iterator[OpenedImage]:
    """Reads the header only. Any failure, here or inside the block, is an `InputError`."""
    if not data:
        raise InputError("missing_image", "The image is empty.")
    with _as_input_errors(), identify(data, max_pixels) as image:
        area = max(image.width * image.height, _tile_area(image))
        _check_size(image, area, max_pixels)
        refuse_if_slow(image, data)
        # A large JPEG is decoded at a fraction of its size, but never near the target's.
        side = 2 * math.ceil(max(rule.width, rule.height) / (rule.crop or 1))
        image.draft(None, (side, side))
        yield OpenedImage(image, rule, area)


class _FirstGifFrame(GifImagePlugin.GifImageFile):
    """Pillow would allocate the canvas that clears this frame, before anyone knows its size."""

    disposal_method = property(lambda _: 0, lambda *_: None)


def identify(data: bytes, max_pixels: int = MAX_PIXELS) -> ImageFile.ImageFile:
    """As `Image.open`, whose limit on pixels is the whole process's and not ours to set."""
    Image.init()
    for name in (name for name in FORMATS if name in Image.OPEN):
        reader, accepts = Image.OPEN[name]
        if accepts and (isinstance(verdict := accepts(data[:16]), str) or not verdict):
            continue
        if name == "WEBP" and _webp_area(data) > max_pixels:
            raise _too_many_pixels(max_pixels)
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # Not of this format.
            return (_FirstGifFrame if name == "GIF" else reader)(io.BytesIO(data), "")
    raise InputError(
        "unsupported_image", f"This is not an image in a known format ({', '.join(FORMATS)})."
    )


def loaded(image: Image.Image) -> Image.Image:
    """An image that its owner opened, held to the limits of a file."""
    if 0 in image.size:
        raise InputError("missing_image", "The image is empty.")
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise InputError("unreadable_file", "The image's file was closed before it was loaded.")
    with _as_input_errors():
        _check_size(image, image.width * image.height, MAX_PIXELS)
        image.load()
    return image


@contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError("too_many_pixels", f"Pillow refuses the image: {error}") from None
    except Exception as error:  # Decoders raise OSError, SyntaxError, ValueError and more.
        raise InputError("damaged_image", f"The image is damaged: {error}") from error


def to_pixels(image: Image.Image, rule: DecodeRule) -> Pixels:
    """An opened image → (height, width, channels)."""
    profile = image.info.get("icc_profile")
    turn = _turn_upright(image)
    image = _opaque(_eight_bit(image), rule.background)
    if turn is not None:
        image = image.transpose(turn)
    resample = Image.Resampling[rule.interpolation.upper()]
    image = image.resize((rule.width, rule.height), resample, _window(image.size, rule))
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = image.convert("L" if rule.channels == 1 else "RGB")
    return np.asarray(image).reshape(rule.shape)


def to_array(image: Image.Image) -> Pixels:
    """An opened image at its own size, upright and in sRGB. Transparency waits for a rule."""
    profile = image.info.get("icc_profile")
    turn = _turn_upright(image)
    image = _eight_bit(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = image.convert("RGBA").convert("RGB") if alpha else _opaque(image, "white")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = image.convert("L" if image.mode == "L" else "RGB")
    if alpha:
        image.putalpha(alpha)
    return np.asarray(image if turn is None else image.transpose(turn))


def to_image(pixels: Pixels) -> Image.Image:
    """(height, width, channels) → a grey or RGB image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def to_png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    to_image(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _webp_area(data: bytes) -> int:
    """From the header, because the decoder allocates its canvas as it opens."""

    def number(start: int, size: int) -> int:
        return int.from_bytes(data[start : start + size], "little")

    match data[12:16]:
        case b"VP8X":
            return (number(24, 3) + 1) * (number(27, 3) + 1)
        case b"VP8L":
            return ((number(21, 4) & 0x3FFF) + 1) * ((number(21, 4) >> 14 & 0x3FFF) + 1)
    return (number(26, 2) & 0x3FFF) * (number(28, 2) & 0x3FFF)


def _tile_area(image: Image.Image) -> int:
    """A TIFF is decoded by whole tiles, which may be far larger than the image."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return 0
    tags = image.tag_v2
    return int(tags.get(ExifTags.Base.TileWidth, 0)) * int(tags.get(ExifTags.Base.TileLength, 0))


def _too_many_pixels(max_pixels: int) -> InputError:
    return InputError(
        "too_many_pixels", f"The image has more than {max_pixels:,} pixels. Scale it down first."
    )


def _check_size(image: Image.Image, area: int, max_pixels: int) -> None:
    if area > max_pixels:
        raise _too_many_pixels(max_pixels)
    width, height = image.size
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            "unsupported_image",
            f"The image has {width}x{height} pixels; one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other.",
        )


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # Malformed EXIF must not fail good pixels.
        return None


def _eight_bit(image: Image.Image) -> Image.Image:
    # Pillow opens a 16-bit PGM as 32-bit, scaled to 0…65535.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        deep = np.asarray(image)
        grey = Image.fromarray((deep >> 8).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(deep != image.info["transparency"]))
        return grey
    if image.mode in ("I", "F"):
        raise InputError(
            "unsupported_image",
            "The image has 32-bit, signed or floating-point pixels, whose range is unknown. "
            "Save it with 8 or 16 unsigned bits a channel.",
        )
    return image


def _opaque(image: Image.Image, background: str) -> Image.Image:
    """Any 8-bit mode → L, RGB or CMYK."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        canvas = Image.new(mode, image.size, background)
        canvas.paste(layer, mask=layer)
        return canvas
    return image if image.mode in (mode, "CMYK") else image.convert(mode)


def _window(size: tuple[int, int], rule: DecodeRule) -> tuple[float, float, float, float] | None:
    if rule.crop is None:
        return None
    width, height = size
    scale = rule.crop * min(width / rule.width, height / rule.height)
    left = max(0.0, (width - scale * rule.width) / 2)
    top = max(0.0, (height - scale * rule.height) / 2)
    return left, top, width - left, height - top


def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    cache = len(profile) <= _LARGEST_CACHED_PROFILE
    return (_build_transform if cache else _build_transform.__wrapped__)(profile, mode)


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None when the profile is unreadable or is for another mode: the pixels count as sRGB."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None


def refuse_if_slow(image: ImageFile.ImageFile, data: bytes) -> None:
    if image.format in ("JPEG", "MPO") and _has_too_many_scans(data):
        raise InputError(
            "unsupported_image", f"The JPEG has over {MAX_JPEG_SCANS} scans. Save it again."
        )
    in_python = any(tile.codec_name in Image.DECODERS for tile in image.tile)
    if in_python and image.width * image.height * len(image.getbands()) > MAX_VALUES_IN_PYTHON:
        raise InputError(
            "unsupported_image",
            f"This kind of {image.format} file (plain text, run-length coded, or of an unusual "
            "depth) is too slow to decode at this size. Save it as PNG.",
        )


def _has_too_many_scans(data: bytes) -> bool:
    """Walks from marker to marker, so that a thumbnail or an appended video does not count."""
    position = scans = 0
    for _ in range(_MAX_JPEG_SEGMENTS):
        marker = _JPEG_MARKER.search(data, position)
        if marker is None or marker[0] == _END_OF_IMAGE:
            return scans > MAX_JPEG_SCANS
        scans += marker[0] == _START_OF_SCAN
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return True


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
    return loaded(Image.fromarray(to_uint8(channels_last(array))))


def channels_last(array: NDArray[Any]) -> NDArray[Any]:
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


def to_uint8(array: NDArray[Any]) -> Pixels:
    """Of one image or a whole data set. Where the type leaves the range open, values show it."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return np.asarray(array >> 8, np.uint8)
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
