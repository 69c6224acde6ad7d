"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
from pathlib import Path

from training.errors import DataError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    text = _decoded(data)
    if "\0" in text:
        raise DataError(f"{path} is not a text file. Save a spreadsheet as CSV; unpack an archive.")
    return text.rstrip("\x1a")


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
