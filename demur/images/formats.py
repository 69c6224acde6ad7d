"""Opens an image file's header: what it may claim, and a name for a file that is not read."""

import io
import re
import struct
from collections.abc import Sequence
from contextlib import suppress

from PIL import ExifTags, GifImagePlugin, Image, ImageFile, TiffImagePlugin
from pillow_heif import register_heif_opener

from demur.errors import InputError

MAX_ASPECT_RATIO = 200
MAX_JPEG_SCANS = 50  # Encoders write about ten. Each is a pass over the whole image.
MAX_VALUES_IN_PYTHON = 1_000_000  # Pillow's Python decoders take about 2 s for as many.

register_heif_opener()

_Tag = ExifTags.Base

# A signature's offset and bytes, and what a file that has it is.
_OTHER_FORMATS = [
    (128, b"DICM", "a DICOM file. Apply its window, and save it as PNG"),
    (0, b"PAR1", "a Parquet file. Write its images out as files, and its labels as CSV"),
    (4, b"jP  ", "a JPEG 2000 file. Save it as PNG"),
    (0, b"\xff\x4f\xff\x51", "a JPEG 2000 file. Save it as PNG"),
    (4, b"JXL ", "a JPEG XL file. Save it as PNG"),
    (0, b"%PDF", "a PDF file. Save its pages as PNG"),
    (0, b"\x93NUMPY", "a NumPy file. Save it as PNG, or for a fit in a .npz"),
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the file with `git lfs pull`"),
]

_MAX_JPEG_SEGMENTS = 1000
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


class _FirstGifFrame(GifImagePlugin.GifImageFile):
    """Pillow would allocate the canvas that clears this frame, before anyone knows its size."""

    disposal_method = property(lambda _: 0, lambda *_: None)


class _Tiff(TiffImagePlugin.TiffImageFile):
    """Pillow takes a TIFF whose pixels it has no mode for to be no TIFF at all."""

    def _setup(self) -> None:
        tags = self.tag_v2
        channels = tags.get(_Tag.SamplesPerPixel, 1)
        if channels == 1:  # One plane is no layout, and Pillow would misread it as one.
            tags.pop(_Tag.PlanarConfiguration, None)
        try:
            super()._setup()
        except SyntaxError:
            kinds = {2: "signed", 3: "floating-point"}
            kind = kinds.get(tags.get(_Tag.SampleFormat, (1,))[0], "unsigned")
            raise InputError(
                "unsupported_image",
                f"The TIFF has {channels} channel(s) of {tags.get(_Tag.BitsPerSample, (1,))[0]}-"
                f"bit {kind} pixels, in a form that cannot be read. Save it as grey or RGB with 8 "
                "or 16 unsigned bits a channel.",
            ) from None


_READERS = {"GIF": _FirstGifFrame, "TIFF": _Tiff}


def open_header(data: bytes, formats: Sequence[str], max_pixels: int) -> ImageFile.ImageFile:
    Image.init()
    for name in (name for name in formats if name in Image.OPEN):
        reader, accepts = Image.OPEN[name]
        if accepts and (isinstance(verdict := accepts(data[:16]), str) or not verdict):
            continue
        if name == "WEBP" and _webp_area(data) > max_pixels:
            raise _too_many_pixels(max_pixels)
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # Not of this format.
            return _READERS.get(name, reader)(io.BytesIO(data), "")
    unknown = f"not an image in a known format ({', '.join(formats)})"
    raise InputError("unsupported_image", f"This is {other_format(data) or unknown}.")


def other_format(data: bytes) -> str | None:
    """What a file is and what to do about it, if it is in a format that users often bring."""
    return next((what for at, mark, what in _OTHER_FORMATS if data.startswith(mark, at)), None)


def decoded_area(image: Image.Image) -> int:
    """A TIFF is decoded by whole tiles, which may be far larger than the image."""
    area = image.width * image.height
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return area
    tags = image.tag_v2
    return max(area, int(tags.get(_Tag.TileWidth, 0)) * int(tags.get(_Tag.TileLength, 0)))


def check_size(image: Image.Image, area: int, max_pixels: int) -> None:
    if area > max_pixels:
        raise _too_many_pixels(max_pixels)
    width, height = image.size
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            "unsupported_image",
            f"The image has {width}x{height} pixels; one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other.",
        )


def refuse_if_slow(image: ImageFile.ImageFile, data: bytes) -> None:
    if image.format in ("JPEG", "MPO") and _has_too_many_scans(image, data):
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


def _has_too_many_scans(image: Image.Image, data: bytes) -> bool:
    """Walks from marker to marker, so that a thumbnail or an appended video does not count.

    A baseline scan of all channels is the only one decoded, so a phone's file is not searched.
    """
    whole = None if image.info.get("progressive") else bytes([len(image.getbands())])
    position = scans = 0
    for _ in range(_MAX_JPEG_SEGMENTS):
        marker = _JPEG_MARKER.search(data, position)
        if marker is None or marker[0] == _END_OF_IMAGE:
            return scans > MAX_JPEG_SCANS
        scans += (is_scan := marker[0] == _START_OF_SCAN)
        if is_scan and scans == 1 and data[marker.end() + 2 : marker.end() + 3] == whole:
            return False
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    return True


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


def _too_many_pixels(max_pixels: int) -> InputError:
    return InputError(
        "too_many_pixels", f"The image has more than {max_pixels:,} pixels. Scale it down first."
    )
