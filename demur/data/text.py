"""The text of a user's label table or list of classes."""

import re
from pathlib import Path

from bs4 import UnicodeDammit

from demur.errors import DataError, InputError
from demur.images.files import check_plain_file, read_file
from demur.images.formats import other_format
from demur.terminal import warn

_REMEDY = "Save it as UTF-8, or name its encoding with --encoding."
_OPENING_FENCE = re.compile(r"\s*[`~]{3,6}( ?[\w-]+(?= *[\r\n]))?")  # With a language, if alone.
_CLOSING_FENCE = re.compile(r"[`~]{3,6}\s*\Z")


def read_text(path: Path, encoding: str | None = None) -> str:
    """No character is ever replaced, since two class names could then become one."""
    try:
        check_plain_file(path)
        data = read_file(path)
    except InputError as error:
        raise DataError(f"{path}: {error}") from error
    if what := other_format(data):
        raise DataError(f"{path} is {what}.")
    text = _in_encoding(data, encoding, path) if encoding else _in_usual_encoding(data, path)
    return _without_code_fence(text.rstrip("\x1a"))


def _without_code_fence(text: str) -> str:
    """For text copied from Markdown. Only the ends are searched: a table may be very long."""
    start = opening.end() if (opening := _OPENING_FENCE.match(text)) else 0
    closing = _CLOSING_FENCE.search(text, max(start, len(text.rstrip()) - 6))
    return text[start : closing.start() if closing else None]


def _in_encoding(data: bytes, encoding: str, path: Path) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(f"{path} is not in --encoding {encoding}: {error}.") from error


def _in_usual_encoding(data: bytes, path: Path) -> str:
    if not data:
        return ""
    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = found.unicode_markup or ""
    if "\0" in text or (found.contains_replacement_characters and b"\0" in data):
        raise DataError(
            f"{path} is not a text file. Save a spreadsheet as CSV, unpack an archive, or give "
            "--encoding for UTF-16 without a byte order mark."
        )
    if found.contains_replacement_characters and text:
        raise DataError(f"{path} is in no known encoding. {_REMEDY}")
    if not (found.original_encoding or "utf").startswith("utf"):
        warn(f"{path} is not UTF-8, and was read as {found.original_encoding}. {_REMEDY}")
    return text
