"""Refuses the files whose size in pixels does not bound the time that they take to decode."""

import re

from PIL import Image, ImageFile

from service.core.errors import InputError

MAX_JPEG_SCANS = 50  # Encoders write about ten. Each is a pass over the whole image.
MAX_VALUES_IN_PYTHON = 1_000_000  # Pillow's Python decoders take about 2 s for as many.

_MAX_JPEG_SEGMENTS = 1000
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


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
