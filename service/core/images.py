"""The one door for pixels: fitting and serving both see an image through `decode`."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, TiffImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener
from pydantic import BaseModel, ConfigDict, Field

from service.core.arrays import Pixels
from service.core.errors import InputError
from service.core.slow_images import refuse_if_slow

# Named one by one, because some of Pillow's other plug-ins start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 200

register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # See `_guard_opening`.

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

Side = Annotated[int, Field(ge=1, le=8192)]
Interpolation = Literal["bilinear", "bicubic", "lanczos"]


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


@dataclass(frozen=True)
class Opened:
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
def open_image(data: bytes, rule: DecodeRule, max_pixels: int) -> Iterator[Opened]:
    """Reads the header only. Any failure, here or inside the block, is an `InputError`."""
    if not data:
        raise InputError("missing_image", "The image is empty.")
    _guard_opening(max_pixels)
    with _as_input_errors(max_pixels), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        area = max(image.width * image.height, _tile_area(image))
        _check_size(image, area, max_pixels)
        refuse_if_slow(image, data)
        # A large JPEG is decoded at a fraction of its size, but never near the target's.
        side = 2 * math.ceil(max(rule.width, rule.height) / (rule.crop or 1))
        image.draft(None, (side, side))
        yield Opened(image, rule, area)


def loaded(image: Image.Image) -> Image.Image:
    """An image that its owner opened, held to the limits of a file."""
    if 0 in image.size:
        raise InputError("missing_image", "The image is empty.")
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise InputError("unreadable_file", "The image's file was closed before it was loaded.")
    with _as_input_errors(MAX_PIXELS):
        _check_size(image, image.width * image.height, MAX_PIXELS)
        image.load()
    return image


@contextmanager
def _as_input_errors(max_pixels: int) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels(max_pixels) from None
    except UnidentifiedImageError:
        raise InputError(
            "unsupported_image", f"This is not an image in a known format ({', '.join(FORMATS)})."
        ) from None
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


def _guard_opening(max_pixels: int) -> None:
    """GIF and WebP allocate their canvas while they open, so only Pillow can stop them in time.

    Its limit is global. It warns at that limit, and refuses at twice as much.
    """
    Image.MAX_IMAGE_PIXELS = math.ceil(max(max_pixels, MAX_PIXELS) / 2)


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
