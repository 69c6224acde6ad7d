"""The record's format, and its writer.

A record has a folder for each day in UTC, and in it a SQLite file for each process that wrote.
No file has a second writer or is ever opened again, so writers wait for nobody, and whatever a
kill or a reader leaves behind is in nobody's way.
"""

import json
import math
import secrets
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from demur.errors import RecordError

if TYPE_CHECKING:  # A search should not wait for onnxruntime and scipy to load.
    from demur.inference.answers import Answer
    from demur.inference.predictor import Predictor

FORMAT_VERSION = 1

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)

_SCHEMA = f"""
PRAGMA journal_mode = MEMORY;  -- A journal that a kill left on disk would bar read-only users.
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN;
CREATE TABLE models (
    model_key INTEGER PRIMARY KEY, model_name TEXT, model TEXT, good TEXT, limits TEXT
);
CREATE TABLE entries (
    unix_ms INTEGER NOT NULL, model_key INTEGER REFERENCES models, part TEXT, sha256 TEXT,
    label TEXT, confidence REAL, ood INTEGER, defer INTEGER, reasons TEXT, error TEXT,
    source TEXT, request_id TEXT, capture_id TEXT, stamp TEXT
);
CREATE INDEX by_part ON entries (part) WHERE part IS NOT NULL;
CREATE VIEW decisions AS
    SELECT strftime('%Y-%m-%dT%H:%M:%fZ', unix_ms / 1000.0, 'unixepoch') AS time, *
    FROM entries LEFT JOIN models USING (model_key);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Model(NamedTuple):
    """A model with the limits in force. A file holds it once, however much it decides."""

    name: str  # As it is served.
    id: str
    good: str | None  # In an inspection.
    limits: str  # JSON.

    @classmethod
    def of(cls, predictor: "Predictor", name: str | None = None) -> Self:
        promises = [
            {
                "name": kind,
                "label": label,
                "rate": promise.rate,
                "threshold": promise.threshold if math.isfinite(promise.threshold) else None,
                "certified": promise.certified,
            }
            for kind, label, promise in predictor.promises.each()
        ]
        limits = {
            "promises": promises,
            "accept_only": predictor.promises.accept_only,
            "caveats": predictor.certificate.caveats,
        }
        manifest = predictor.manifest
        return cls(name or manifest.name, predictor.id, manifest.good, json.dumps(limits))


class Decision(NamedTuple):
    """An answer, or with `error` a refusal. The fields are in the order of the stored columns."""

    model: Model | None = None
    part: str | None = None
    sha256: str | None = None
    label: str | None = None
    confidence: float | None = None
    ood: bool | None = None
    defer: bool | None = None
    reasons: str | None = None  # Joined by "|".
    error: str | None = None
    source: str | None = None  # Where the image came from.
    request_id: str | None = None
    capture_id: str | None = None
    stamp: str | None = None  # By which --watch knows a file again.

    @classmethod
    def of(cls, answer: "Answer", model: Model, **origin: str | None) -> Self:
        return cls(
            model,
            label=answer.label,
            confidence=answer.confidence,
            ood=answer.ood,
            defer=answer.defer,
            reasons="|".join(answer.reasons),
            capture_id=answer.capture_id,
            **origin,
        )


def to_milliseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MILLISECOND


def from_milliseconds(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * _MILLISECOND


def time_text(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def day_of(time: datetime) -> str:
    return time.astimezone(UTC).date().isoformat()


class RecordWriter:
    """One for each process. Its threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._file: _DayFile | None = None
        self._lock = threading.RLock()

    def write(self, decisions: Sequence[Decision], time: datetime | None = None) -> datetime:
        """Keeps all of them, safe from `kill -9`, and gives their time; or keeps none, and raises.

        After a failure the next call starts a new file, so writing none tests for recovery.
        """
        with self._lock:
            time = time or datetime.now(UTC)
            day = day_of(time)
            try:
                if not (self._file and self._file.day == day and self._file.path.exists()):
                    self.close()
                    self._file = _DayFile(self._folder, day)
                self._file.append(decisions, to_milliseconds(time))
            except (OSError, sqlite3.Error, UnicodeError) as error:
                self.close()
                cause = getattr(error, "strerror", error)
                raise RecordError(f"Cannot write to --record {self._folder}: {cause}.") from error
            return time

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._file = None


class _DayFile:
    _INSERT = f"INSERT INTO entries VALUES (?{', ?' * len(Decision._fields)})"

    def __init__(self, folder: Path, day: str) -> None:
        self.day = day
        self.path = folder / day / f"{secrets.token_hex(8)}.sqlite"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(self.path, check_same_thread=False)
        self._keys: dict[Model | None, int | None] = {None: None}
        self._has_tables = self._has_decisions = False

    def append(self, decisions: Sequence[Decision], time: int) -> None:
        if not self._has_tables:
            self._database.executescript(_SCHEMA)
            self._has_tables = True
        with self._database:
            rows = [(time, self._key(each.model), *each[1:]) for each in decisions]
            self._database.executemany(self._INSERT, rows)
        self._has_decisions |= bool(rows)

    def _key(self, model: Model | None) -> int | None:
        if model and model not in self._keys:
            added = self._database.execute("INSERT INTO models VALUES (NULL, ?, ?, ?, ?)", model)
            self._keys[model] = added.lastrowid
        return self._keys[model]

    def close(self) -> None:
        """Folds the log into the file. If a reader or the disk prevents that, the log stays."""
        with suppress(sqlite3.Error):
            self._database.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = MEMORY")
        self._database.close()
        if not self._has_decisions:
            with suppress(OSError):
                for suffix in ("", "-wal", "-shm"):
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
