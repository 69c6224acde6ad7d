"""What the clients send: pictures, damaged files, phone photos and bombs. All are seeded."""

import io
import random
import struct
import zlib
from typing import Any

import numpy as np
from PIL import ExifTags, Image

import demur.images.formats  # noqa: F401 (It teaches Pillow HEIF.)

FIFTY_MEGAPIXELS = (8160, 6144)


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture(size: tuple[int, int], seed: int, grain: int = 0) -> Image.Image:
    """Smooth colours, with as much sensor noise as `grain` says."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 256 - grain, (6, 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + generator.integers(0, grain + 1, smooth.shape, np.uint8))


def damaged(file: bytes, chance: random.Random) -> bytes:
    """Cut short, or with a few bytes changed. Some such files still decode."""
    if chance.random() < 0.3:
        return file[: chance.randrange(1, len(file))]
    changed = bytearray(file)
    for _ in range(chance.randint(1, 8)):
        changed[chance.randrange(min(len(file), 400))] = chance.randrange(256)
    return bytes(changed)


def phone_photos() -> dict[str, bytes]:
    """Held upright, so that each also has to be turned."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grainy, smooth = picture(FIFTY_MEGAPIXELS, 0, grain=24), picture(FIFTY_MEGAPIXELS, 1)
    return {
        "JPEG": saved(grainy, "JPEG", quality=92, exif=exif),
        "progressive JPEG": saved(grainy, "JPEG", quality=85, progressive=True, exif=exif),
        "PNG": saved(smooth, "PNG", compress_level=1, exif=exif),
        "WebP": saved(smooth, "WEBP", method=0, exif=exif),
        "HEIC": saved(smooth, "HEIF", tile_size=512, enc_params={"preset": "ultrafast"}),
    }


def header_bombs() -> dict[str, bytes]:
    """Small files that claim gigabytes."""
    dot = Image.new("RGB", (16, 16))
    jpeg = saved(dot, "JPEG")
    size_at = jpeg.index(b"\xff\xc0") + 5
    webp = saved(dot, "WEBP", lossless=True)
    return {
        "PNG": _png(60_000, 60_000, zlib.compress(bytes(1000))),
        "JPEG": jpeg[:size_at] + struct.pack(">HH", 65_000, 65_000) + jpeg[size_at + 4 :],
        "WebP": webp[:21] + struct.pack("<I", 16_000 | 16_000 << 14) + webp[25:],
        "GIF": _gif_that_clears_its_canvas(65_000),
        "TIFF": _tiff_with_one_tile(32_768),
        "JSON": b'{"image": [' + b"[]," * 100_000 + b"[]]}",
    }


def transparent_png(side: int) -> bytes:
    """A whole and valid file, a thousand times smaller than its pixels."""
    packer, row = zlib.compressobj(), bytes(1 + 4 * side)
    return _png(side, side, b"".join(packer.compress(row) for _ in range(side)) + packer.flush())


def keyed_png(rows: list[bytes], width: int, bits: int, key: tuple[int, ...]) -> bytes:
    """Grey or RGB at any depth, with the colour `key` transparent."""
    data = zlib.compress(b"".join(b"\0" + row for row in rows))
    transparency = b"tRNS" + struct.pack(f">{len(key)}H", *key)
    return _png(width, len(rows), data, bits, 0 if len(key) == 1 else 2, transparency)


def tiff(strips: list[bytes], side: int, bits: int, channels: int, **named: int) -> bytes:
    """Uncompressed, with a strip for each plane or one for all. Tags go by their EXIF names."""
    body = b"".join(strips)
    tags = {
        256: [side], 257: [side], 258: [bits] * channels, 259: [1], 277: [channels], 278: [side],
        262: [2 if channels == 3 else 1], 284: [2 if len(strips) > 1 else 1],
        273: [8 + number * len(strips[0]) for number in range(len(strips))],
        279: [len(strip) for strip in strips],
    } | {int(ExifTags.Base[name]): [value] for name, value in named.items()}  # fmt: skip
    entries = b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"<{len(values)}H", *values)
        if len(packed) > 4:
            packed, body = struct.pack("<I", 8 + len(body)), body + packed
        entries += struct.pack("<HHI", tag, 3, len(values)) + packed.ljust(4, b"\0")
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


def _png(
    width: int, height: int, data: bytes, bits: int = 8, colour_type: int = 6, *others: bytes
) -> bytes:
    def chunk(content: bytes) -> bytes:
        size, checksum = len(content) - 4, zlib.crc32(content)
        return struct.pack(">I", size) + content + struct.pack(">I", checksum)

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    chunks = map(chunk, [header, *others, b"IDAT" + data, b"IEND"])
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def _gif_that_clears_its_canvas(side: int) -> bytes:
    screen = b"GIF89a" + struct.pack("<HHBBB", side, side, 0, 1, 0)
    dispose_to_background = b"\x21\xf9\x04\x08\0\0\0\0"
    frame = b"," + struct.pack("<HHHHB", 0, 0, side, side, 0) + b"\x02\x01\x2c\0"
    return screen + dispose_to_background + frame + b";"


def _tiff_with_one_tile(side: int) -> bytes:
    tile = zlib.compress(bytes(1000))
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: side, 323: side, 324: 8, 325: len(tile)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(tile)) + tile + directory
