"""Reviewers' verdicts, and their journal in the capture folder.

A verdict is in the journal before anyone is told that it is kept. So the folder always holds its
own labels: they are read without the label store, which can be built again from them.
"""

import difflib
import os
import re
import secrets
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from demur.data.captures import JOURNAL, Queue
from demur.errors import DataError, StoreError
from demur.images.files import printable
from demur.promises.evidence import FOREIGN_LABEL, NO_LABEL, SKIPPED_LABEL

State = Literal["waiting", "labelled", "foreign", "skipped"]

MAX_CLASS_NAME = 200
# As CVAT, FiftyOne and Roboflow name the folder or the column of the images that have none.
MEANS_NO_LABEL = re.compile(
    r"[\W_]*(no[ _-]?label|(un|not[ _-]?)(label?led|annotated|tagged))[\W_]*", re.IGNORECASE
)


class Verdict(NamedTuple):
    state: State
    label: str = NO_LABEL

    @property
    def name(self) -> str:
        """As a label of a data set."""
        return {"foreign": FOREIGN_LABEL, "skipped": SKIPPED_LABEL}.get(self.state, self.label)


class JournalEntry(BaseModel):
    """One verdict, with all that is needed of its capture if the files are gone."""

    id: str
    state: State
    label: str
    time: float  # In Unix seconds. Of one capture's verdicts, the latest holds.
    queue: Queue
    file: str
    model: str  # The id of the bundle that answered.
    position: int  # Of an audit image among that bundle's, from 1.
    audited: tuple[int, int]  # The bundle's accepted and deferred audit images at that time.
    answer: dict[str, Any]

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.state, self.label)

    def count_audit(self, sizes: dict[str, tuple[int, int]]) -> None:
        """Raises its bundle's entry in `sizes`. A store that was built again may count too few."""
        accepted, deferred = map(max, self.audited, sizes.get(self.model, (0, 0)))
        sizes[self.model] = accepted, deferred


class _Header(BaseModel):
    format: Literal[1] = 1
    journal: str  # It tells this one from any that stood here before.


class Journal:
    """JSON Lines that are only ever added to. Any number of readers need no lock."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        self._lock = FileLock(folder / f".{JOURNAL}.lock", timeout=5)

    def identity(self) -> tuple[str, int] | None:
        """Its id and its size, if it is there."""
        try:
            with self.path.open("rb") as file:
                header = _Header.model_validate_json(file.readline())
                return header.journal, file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(str(error)) from error
        except ValidationError:
            raise StoreError(
                f"{self.path} is damaged, or from a later release of Demur. If you move it away, "
                "the service writes it again from the label store."
            ) from None

    def create(self, entries: Iterable[JournalEntry]) -> None:
        """It appears whole."""
        partial = self.path.with_name(f".{JOURNAL}.partial")
        with partial.open("wb") as file:
            _write(file, [_Header(journal=secrets.token_hex(8))])
            _write(file, entries)
        partial.replace(self.path)

    def append(self, entries: Iterable[JournalEntry]) -> None:
        """On return they are on the disk."""
        with self._lock, self.path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # The last line was cut short, by a kill or a full disk.
                file.write(b"\n")
            _write(file, entries)

    def whole_lines(self) -> int:
        """Its entries that are not cut short or blanked out, counted quickly."""
        with self.path.open("rb") as file:
            whole = (
                x.startswith(b'{"id"') and x.endswith(b"}}\n") and b"\0" not in x for x in file
            )
            return sum(whole)

    def read(self, offset: int = 0) -> Iterator[tuple[JournalEntry, int]]:
        """The entries from a byte on, each with the offset after it."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):  # It is being written.
                    return
                offset += len(line)
                with suppress(ValidationError):  # The header, or a line that was cut short.
                    yield JournalEntry.model_validate_json(line), offset


def _write(file: BinaryIO, lines: Iterable[BaseModel]) -> None:
    file.writelines(f"{line.model_dump_json()}\n".encode() for line in lines)
    file.flush()
    os.fsync(file.fileno())


def names_foreign(text: str) -> bool:
    return text.strip("()[] ").casefold() == FOREIGN_LABEL


def checked_label(text: str, classes: Sequence[str], may_be_new: bool, how_to_add: str) -> str:
    """The class that `text` names. One that is new must be meant, and not a typing error."""
    label = unicodedata.normalize("NFC", text).strip()
    if label in classes:
        return label
    if twins := [name for name in classes if name.casefold() == label.casefold() and name[1:]]:
        raise DataError(f"There is no class {label!r}. It is spelled {twins[0]!r}.")
    if names_foreign(label):
        raise DataError('"foreign" is no class. For an image of none, send "foreign": true.')
    if MEANS_NO_LABEL.fullmatch(label):
        raise DataError(f'{label!r} is no class. If nobody can tell, send "skip": true.')
    if not label or len(label) > MAX_CLASS_NAME or printable(label) != label:
        raise DataError(f"A class's name has 1 to {MAX_CLASS_NAME} printable characters.")
    if not may_be_new:
        close = difflib.get_close_matches(label, classes)
        guess = f" Perhaps {' or '.join(map(repr, close))}." if close else ""
        raise DataError(f"There is no class {label!r}.{guess} To add it, {how_to_add}.")
    return label
