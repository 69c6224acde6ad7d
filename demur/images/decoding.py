"""The one way to pixels: from a file, a PIL image or an array to the model's input.

Fitting, evaluation, the command line and HTTP all decode here.
"""

import errno
import io
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from demur.errors import InputError
from demur.images.bit_depth import FULL_DEPTH, BitDepth, eight_bit, is_16_bit_colour, to_uint8
from demur.images.files import read_file
from demur.images.formats import check_size, decoded_area, open_header, refuse_if_slow
from demur.tensors import Pixels

# Named one by one, because some of Pillow's other plug-ins start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
MAX_PIXELS = 120_000_000
PICTURE_SIDE = 2048

Side = Annotated[int, Field(ge=1, le=8192)]
Size = tuple[int, int]  # Width and height.
Rectangle = tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt]  # X, Y, width, height.
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]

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
_SIDEWAYS = [_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class DecodeRule(BaseModel):
    """How any image becomes the model's input. A change to the pixels needs a new `version`."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = Field(
        1, description="The version of the decoding steps. There is only one so far."
    )
    width: Side = Field(description="The width of the model's input, in pixels.")
    height: Side = Field(description="The height of the model's input, in pixels.")
    channels: Literal[1, 3] = Field(
        description="The model sees grey with 1, and RGB colour with 3."
    )
    crop: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Null stretches the whole frame to the input size. A number takes the largest "
        "centred window of the input's shape and keeps that share of its side.",
    )
    squash: bool = Field(
        False, description="The crop keeps its share of each side of the frame, whatever its shape."
    )
    region: Rectangle | None = Field(
        None, description="Only this X, Y, width and height of the upright frame, in its pixels."
    )
    frame: tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="With a region: the width and height that a frame must have."
    )
    pad: bool = Field(
        False, description="The frame keeps its shape, and its edge is repeated to fill the input."
    )
    interpolation: Interpolation = Field(
        "bilinear", description="The filter with which an image is resized to the input size."
    )
    background: Literal["white", "black"] = Field(
        "white", description="What shows through transparent pixels."
    )
    bit_depth: BitDepth = Field(FULL_DEPTH, description="The low bits that 16-bit images use.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def whole(self) -> "DecodeRule":
        """For an image that is to lose and gain nothing at its edges."""
        return self.model_copy(update={"crop": None, "region": None, "pad": False})

    def window(self, frame: Size) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of what the model sees of a frame."""
        width, height = frame
        if self.region:
            x, y, across, down = self.region
            if frame != self.frame:
                raise _unsupported(
                    f"The image has {width} × {height} pixels, and the model inspects a region of "
                    f"frames of {' × '.join(map(str, self.frame or ()))}. Send the whole frame."
                )
            return x, y, x + across, y + down
        if self.crop is None:
            return 0, 0, width, height
        scale = self.crop * min(width / self.width, height / self.height)
        kept = (scale * self.width, scale * self.height)
        if self.squash:
            kept = (self.crop * width, self.crop * height)
        left, top = max(0.0, (width - kept[0]) / 2), max(0.0, (height - kept[1]) / 2)
        return left, top, width - left, height - top

    def placement(self, frame: Size) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of that window within the input."""
        if not self.pad:
            return 0, 0, self.width, self.height
        left, top, right, bottom = self.window(frame)
        scale = min(self.width / (right - left), self.height / (bottom - top))
        width, height = (max(1, round(scale * side)) for side in (right - left, bottom - top))
        x, y = (self.width - width) // 2, (self.height - height) // 2
        return x, y, x + width, y + height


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
    return to_pixels(as_image(image, rule.bit_depth), rule)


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
        if is_16_bit_colour(image) and self.rule.bit_depth < FULL_DEPTH:  # It is decoded twice.
            copies = 32
        codec = _CODEC_BYTES.get(image.format or "", 0)
        if image.format in ("JPEG", "MPO"):  # Several scans keep every coefficient, at full size.
            codec = 2 * len(image.getbands())
        return copies * image.width * image.height + codec * self.area

    def decode(self) -> Pixels:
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
        area = decoded_area(image)
        check_size(image, area, max_pixels)
        refuse_if_slow(image, data)
        # A large JPEG is decoded at a fraction of its size, but never near the target's.
        side = 2 * math.ceil(max(rule.width, rule.height) / (rule.crop or 1))
        if not rule.region:  # It is given in the pixels of the file.
            image.draft(None, (side, side))
        yield OpenedImage(image, rule, area)


def identify(data: bytes, max_pixels: int = MAX_PIXELS) -> ImageFile.ImageFile:
    """As `Image.open`, whose limit on pixels is the whole process's and not ours to set."""
    return open_header(data, FORMATS, max_pixels)


def _loaded(image: Image.Image, bit_depth: int) -> Image.Image:
    """An image that its owner opened, held to the limits of a file."""
    if 0 in image.size:
        raise InputError("missing_image", "The image is empty.")
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise InputError("unreadable_file", "The image's file was closed before it was loaded.")
    with _as_input_errors():
        check_size(image, image.width * image.height, MAX_PIXELS)
        return eight_bit(image, bit_depth)


@contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError("too_many_pixels", f"Pillow refuses the image: {error}") from None
    except Exception as error:  # Decoders raise OSError, SyntaxError, ValueError and more.
        if _is_own_fault(error):
            raise
        cause = getattr(error, "strerror", None) or error  # Without the path of any file.
        raise InputError("damaged_image", f"The image is damaged: {cause}") from error


def _is_own_fault(error: Exception) -> bool:
    """Pillow imports plug-ins as it first needs them, which takes files and memory."""
    is_exhausted = isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES
    return is_exhausted or isinstance(error, MemoryError | ImportError)


def to_pixels(image: Image.Image, rule: DecodeRule) -> Pixels:
    """An opened image → (height, width, channels)."""
    image = eight_bit(image, rule.bit_depth)
    profile = image.info.get("icc_profile")
    turn = _turn_upright(image)
    image = _opaque(image, rule.background)
    if turn is not None:
        image = image.transpose(turn)
    resample = Image.Resampling[rule.interpolation.upper()]
    left, top, right, bottom = rule.placement(image.size)
    image = image.resize((right - left, bottom - top), resample, rule.window(image.size))
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    pixels = np.atleast_3d(np.asarray(image.convert("L" if rule.channels == 1 else "RGB")))
    margins = (top, rule.height - bottom), (left, rule.width - right), (0, 0)
    return np.pad(pixels, margins, "edge") if rule.pad else pixels


def frame_size(image: ImageLike) -> Size:
    """Once it is upright."""
    if isinstance(image, str | os.PathLike):
        image = read_file(Path(image))
    if isinstance(image, bytes | bytearray | memoryview):
        with _as_input_errors(), identify(bytes(image)) as opened:
            return frame_size(opened)
    upright = image if isinstance(image, Image.Image) else as_image(image)
    return upright.size[::-1] if _turn_upright(upright) in _SIDEWAYS else upright.size


def picture_of(image: ImageLike, rule: DecodeRule, side: int = PICTURE_SIDE) -> Image.Image:
    """For a person: the whole frame, upright and in colour, with the model's range of pixels."""
    width, height = frame_size(image)
    scale = min(1, side / max(width, height))
    size = {"width": math.ceil(scale * width), "height": math.ceil(scale * height), "channels": 3}
    return to_image(pixels_of(image, rule.whole.model_copy(update=size)))


def to_array(image: Image.Image) -> Pixels:
    """An 8-bit image at its own size, upright and in sRGB. Transparency waits for a rule."""
    profile = image.info.get("icc_profile")
    turn = _turn_upright(image)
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


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception as error:  # Malformed EXIF must not fail good pixels.
        if _is_own_fault(error):
            raise
        return None


def _opaque(image: Image.Image, background: str) -> Image.Image:
    """Any 8-bit mode → L, RGB or CMYK."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        canvas = Image.new(mode, image.size, background)
        canvas.paste(layer, mask=layer)
        return canvas
    return image if image.mode in (mode, "CMYK") else image.convert(mode)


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


def as_image(image: object, bit_depth: int = FULL_DEPTH) -> Image.Image:
    """A PIL image or an array → an 8-bit PIL image that is loaded and within the limits."""
    if isinstance(image, Image.Image):
        return _loaded(image, bit_depth)
    if not hasattr(image, "__array__"):
        raise _unsupported(
            f"An image is a path, a file's bytes, a PIL image or an array, not {type(image)}."
        )
    try:
        array = np.asarray(image)
    except (TypeError, RuntimeError) as error:  # A tensor on a GPU, or one with a gradient.
        raise _unsupported(f"The image cannot be read as an array: {error}") from error
    return _loaded(Image.fromarray(to_uint8(channels_last(array), bit_depth)), bit_depth)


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


def _unsupported(message: str) -> InputError:
    return InputError("unsupported_image", message)
