"""Copies deferred images to where a person will look at them."""

import hashlib
import os
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from service.core.captures import capture_name, was_deferred
from service.core.errors import DemurError
from service.core.inputs import read_file

_LONGEST_STEM = 200  # Bytes. File systems allow 255 for the whole name.
_LONGEST_SUFFIX = 10


class ReviewFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:
            raise DemurError(f"Cannot write to --review {folder}: {error.strerror}.") from error

    def keep(self, image: Path) -> Path:
        """The copy's path. No file is replaced, and a copy that is there already is reused."""
        if not image.is_file():
            raise DemurError("It is not a plain file, so it cannot be copied for review.")
        content = read_file(image)
        digest = hashlib.sha256(content).hexdigest()[:8]
        marks = ("" if n == 0 else f"-{digest}" if n == 1 else f"-{digest}-{n}" for n in count())
        copies = (self._folder / _name(image, mark) for mark in marks)
        try:
            return next(copy for copy in copies if _create(copy, content) or _holds(copy, content))
        except OSError as error:
            raise DemurError(f"Cannot copy it to {self._folder}: {error.strerror}.") from error


def _name(image: Path, mark: str) -> str:
    """Named as the service names its captures, so that no calibration takes it for a fair draw."""
    stem, extension = image.stem, image.suffix[1:]
    if not extension.isalnum() or len(extension) > _LONGEST_SUFFIX:
        stem, extension = image.name, "image"
    if was_deferred(image):
        stem = stem.removesuffix(".deferred")
    stem = stem.lstrip(".")
    while len(os.fsencode(stem)) > _LONGEST_STEM:
        stem = stem[:-1]
    return capture_name((stem or "image") + mark, "deferred", extension)


def _create(path: Path, content: bytes) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
    return True


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
