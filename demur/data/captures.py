"""The capture folder: what its files are called, and what their names say of an image."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, Field, SecretStr, model_validator

from demur.images.decoding import FORMATS
from demur.promises.evidence import Origin

Purpose = Literal["audit", "deferred"]
Queue = Literal["audit", "deferred", "uncaptured"]  # The last is for a part that has only a label.
UNCAPTURED: Queue = "uncaptured"
CaptureOutcome = Literal["kept", "quota", "backlog", "error"]

CAPTURE_ID = re.compile(r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{12}")
DATABASE = "labels.sqlite"
JOURNAL = "labels.jsonl"
FIRST_RELEASE_LOCK = ".labels.lock"
LOCATION = ".labels.store"
# By the name of the image's format.
EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
EXTENSIONS |= {name: name.lower() for name in FORMATS if name not in EXTENSIONS}

# File managers add " copy" or " (2)" to a name that is taken.
_PURPOSE = re.compile(r"\.(audit|deferred)\b[^.]*\.\w+$")


class DatabaseOptions(BaseModel):
    review_database: SecretStr | None = Field(
        None,
        description=f"a postgresql:// URL for the labels (default: {DATABASE} beside the captures)",
    )

    @model_validator(mode="after")
    def _is_postgresql(self) -> Self:
        """Not as the field's own check, whose message would show the password."""
        if self.database_url and not re.match(r"postgres(ql)?(\+\w+)?://", self.database_url):
            raise ValueError("--review-database takes a URL that starts with postgresql://")
        return self

    @property
    def database_url(self) -> str | None:
        return self.review_database.get_secret_value().strip() if self.review_database else None


def is_capture_folder(path: Path) -> bool:
    return any((path / name).exists() for name in (JOURNAL, DATABASE, ".audit.lock"))


def is_from_before_journals(folder: Path) -> bool:
    """It was reviewed under the first release, and its labels are only in the store."""
    signs = (folder / DATABASE, folder / FIRST_RELEASE_LOCK)
    return not (folder / JOURNAL).exists() and any(map(Path.exists, signs))


class Location(NamedTuple):
    """Where a folder's labels were last served from. `LOCATION` has a line for each field."""

    store: str = ""  # Its name.
    key: str = ""  # The model's, under `--models`.
    suffix: str = ""  # Of the PostgreSQL schema, where another folder has the usual one.

    @classmethod
    def read(cls, folder: Path) -> Self:
        with suppress(FileNotFoundError, PermissionError):
            return cls(*(folder / LOCATION).read_text("utf-8").split("\n", 2))
        return cls()

    def save(self, folder: Path) -> None:
        if self != self.read(folder):
            (folder / LOCATION).write_text("\n".join(self), "utf-8")


def uncaptured_id(time: datetime, part: str | None, sha256: str | None) -> str:
    """In the place of a capture's id, for a decision whose image was not kept."""
    digest = hashlib.sha256(repr((time.timestamp(), part, sha256)).encode()).hexdigest()
    return f"{time.astimezone(UTC):%Y%m%dT%H%M%SZ}-{digest[:12]}"


def capture_name(stem: str, purpose: Purpose, extension: str) -> str:
    """The name says why an image was kept, since it survives being sorted into a class folder.

    `STEM.audit.jpg` is a random draw from all traffic. `STEM.deferred.jpg` was picked as hard.
    """
    return f"{stem}.{purpose}.{extension}"


def find_capture(folder: Path, capture_id: str) -> Path | None:
    """Its image, which is that in `audit` if it is in both parts of the folder."""
    paths = (
        Path(folder, purpose, capture_name(capture_id, purpose, extension))
        for purpose in get_args(Purpose)
        for extension in EXTENSIONS.values()
    )
    return next(filter(Path.exists, paths), None) if CAPTURE_ID.fullmatch(capture_id) else None


def list_captures(folder: Path, purpose: Purpose) -> Iterator[str]:
    """The names of the images in one part, in no order."""
    is_image = re.compile(rf"{CAPTURE_ID.pattern}\.{purpose}\.(?!json$)\w+").fullmatch
    with suppress(FileNotFoundError), os.scandir(folder / purpose) as entries:
        yield from (entry.name for entry in entries if is_image(entry.name))


def read_record(image: Path) -> tuple[str, dict[str, Any]] | None:
    """The bundle that answered and its answer, if the image's record is there and whole."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(image.with_suffix(".json").read_bytes())
        return record.get("bundle", record["answer"]["model"]), record["answer"]
    return None


def random_bits(capture_id: str) -> int:
    return int(capture_id[-12:], 16)


def second_of(capture_id: str) -> int:
    """In Unix time."""
    return int(datetime.fromisoformat(capture_id[:16]).timestamp())


def capture_origin(path: Path) -> Origin | None:
    return Origin[found[1].upper()] if (found := _PURPOSE.search(path.name)) else None


def capture_time(path: Path) -> float:
    """From its record; to the second, from its name, if it was moved away from that; or else 0."""
    if found := CAPTURE_ID.search(path.name):
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(path.with_suffix(".json").read_bytes())
            return datetime.fromisoformat(record["time"]).timestamp()
        with suppress(ValueError):
            return second_of(found[0])
    return 0
