"""Finds the file that a table's cell means, though the table was written on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from enum import IntEnum
from functools import cached_property
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from demur.data.samples import MAX_IMAGES
from demur.errors import DataError
from demur.images.files import files_below

Parts = tuple[str, ...]  # Of a path, in one letter case and Unicode form.

_LOCAL_FILE = re.compile(r".*/data/local-files/\?d=")  # As Label Studio serves a folder.
_UPLOAD_MARK = re.compile(r"^[0-9a-f]{8}-")  # It puts one before the name of an upload.


class Match(IntEnum):
    """How loosely cells name their files. A table takes the strictest that finds any."""

    PATH = 0  # From the root, in any letter case.
    ENDING = 1  # The cell ends in the file's path, or that path in the cell.
    PATH_WITHOUT_EXTENSION = 2
    ENDING_WITHOUT_EXTENSION = 3


class Locator:
    def __init__(self, root: Path) -> None:
        self.root = root

    def as_written(self, cell: str) -> Path | None:
        """Or as another system would have spelled it. This needs no search."""
        forward = cell.replace("\\", "/")
        spellings = (cell, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD")))
        paths = (self.root / spelling for spelling in dict.fromkeys(spellings))
        return next(filter(os.path.isfile, paths), None)

    def candidates(self, cell: str, match: Match) -> list[Path]:
        if path := self.as_written(cell):
            return [path]
        if not (wanted := _parts(cell)):
            return []
        index = self._by_name if match <= Match.ENDING else self._by_stem
        found = [(p, path) for p, path in index.get(wanted[-1], []) if _fits(wanted, p, match)]
        if not found and "upload" in wanted and match == Match.ENDING:
            found = self._by_name.get(wanted[-1]) or self._by_name.get(
                _UPLOAD_MARK.sub("", wanted[-1]), []
            )
        longest = max((min(len(parts), len(wanted)) for parts, _ in found), default=0)
        return [path for parts, path in found if min(len(parts), len(wanted)) == longest]

    def locate(self, cell: str, match: Match) -> Path:
        """A file that is not found keeps its path as written, and is then listed as missing."""
        found = self.candidates(cell, match)
        if len(found) > 1:
            raise DataError(
                f"{cell!r} could be {found[0]} or {found[1]}. Give the folder that is meant as "
                "--image-root, or write the paths in full."
            )
        return found[0] if found else self.root / cell

    def namesake(self, cell: str) -> Path | None:
        """A file of that name in another folder, as a hint."""
        found = self._by_name.get(parts[-1], []) if (parts := _parts(cell)) else []
        return found[0][1] if found else None

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Parts, Path]]]:
        index = defaultdict(list)
        for path, error in islice(files_below(self.root), MAX_IMAGES):
            if not error:
                parts = tuple(map(_folded, path.parts[len(self.root.parts) :]))
                index[parts[-1]].append((parts, path))
        return index

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[Parts, Path]]]:
        index = defaultdict[str, list[tuple[Parts, Path]]](list)
        for name, files in self._by_name.items():
            if stem := name.rpartition(".")[0]:
                index[stem] += [((*parts[:-1], stem), path) for parts, path in files]
        return index


def _fits(wanted: Parts, parts: Parts, match: Match) -> bool:
    """A file in another folder never fits: `cats/1.png` is not `dogs/1.png`."""
    if match in (Match.PATH, Match.PATH_WITHOUT_EXTENSION):
        return wanted == parts
    shared = min(len(wanted), len(parts))
    return wanted[-shared:] == parts[-shared:]


def _parts(cell: str) -> Parts:
    if _LOCAL_FILE.match(cell):
        cell = unquote(_LOCAL_FILE.sub("", cell))
    elif "://" in cell or cell.startswith("/data/upload/"):
        cell = unquote(cell.partition("?")[0])
    return tuple(part for part in re.split(r"[\\/]", _folded(cell)) if part not in ("", "."))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
