"""Reads a record while others write it. It needs no right to write, and changes no file."""

import heapq
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from demur.decisions.record import (
    FORMAT_VERSION,
    Decision,
    Model,
    day_of,
    from_milliseconds,
    to_milliseconds,
)
from demur.errors import RecordError

Verdict = Literal["passed", "rejected", "deferred", "refused"]

_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_PAUSES = (0, 0.01, 0.1, 0.5)  # Seconds before each try.
_EMPTY = 4096  # Bytes: a database with no tables.
_PAGE = 5000  # Rows. While a query is open, the writer's log can only grow.

_TABLES = "entries LEFT JOIN models USING (model_key)"
_MODEL = "model_name, model, good, limits"
_COLUMNS = ", ".join(Decision._fields[1:])
# An inspection defers every part that does not pass, also one whose defect it names.
_VERDICT = """CASE
    WHEN error IS NOT NULL THEN 'refused'
    WHEN label != good THEN 'rejected'
    WHEN defer THEN 'deferred'
    WHEN good IS NULL AND label != :good THEN 'rejected'
    ELSE 'passed' END"""
_NAMES = "(SELECT value FROM json_each(:names))"
_UNDER_ITS_OWN_NAME = "instr(model, model_name || '@') = 1"
_CONDITIONS = {
    "part": "part = :part",
    "since": "unix_ms >= :since",
    "until": "unix_ms < :until",
    "model": ":model IN (model_name, model)",
    "names": f"(model_name IN {_NAMES} OR (model IN {_NAMES} AND {_UNDER_ITS_OWN_NAME}))",
    "verdict": f"{_VERDICT} = :verdict",
}


@dataclass(frozen=True)
class Query:
    part: str | None = None
    since: datetime | None = None
    until: datetime | None = None  # Not included.
    model: str | None = None  # Its name or its id.
    verdict: Verdict | None = None
    good: str | None = None  # The only class of a classifier that passes.
    names: Sequence[str] | None = None  # The model's. An id stands for its bundle's own name.

    def where(self) -> str:
        given = [sql for name, sql in _CONDITIONS.items() if getattr(self, name) is not None]
        return " AND ".join(given) or "1"

    def values(self) -> dict[str, Any]:
        return {
            name: to_milliseconds(value) if isinstance(value, datetime) else value
            for name, value in (vars(self) | {"names": json.dumps(self.names)}).items()
        }


class Entry(NamedTuple):
    time: datetime
    verdict: Verdict
    decision: Decision


class Tally(NamedTuple):
    """Like decisions, within one interval of time."""

    first: datetime
    last: datetime
    model: Model | None
    verdict: Verdict
    outcome: str  # The label, or a refusal's code.
    number: int
    minutes: int  # The length of the interval.


class RecordReader:
    """It goes on past a file that it cannot read, and says so in `unreadable`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.unreadable: dict[Path, str] = {}  # With a sentence for each.

    def has_days(self) -> bool:
        return bool(self._days(Query()))

    def classifiers(self, query: Query) -> set[str]:
        """The names of those that the query's days and model may be about."""
        named = replace(Query(), model=query.model)
        sql = f"SELECT model_name FROM models WHERE good IS NULL AND {named.where()}"
        files = (file for day in self._days(query) for file in day)
        return {name for file in files for [name] in self._select(file, sql, named.values())}

    def find(self, query: Query) -> Iterator[Entry]:
        """The oldest first, in constant memory."""
        for files in self._days(query):
            yield from heapq.merge(
                *(self._pages(file, query) for file in files), key=attrgetter("time")
            )

    def latest(self, part: str, names: Sequence[str] | None = None) -> Entry | None:
        """The part's last answer. A refusal is none."""
        return next(self._newest(Query(part, names=names), "error IS NULL", 1), None)

    def captured(self, query: Query, most_a_file: int) -> Iterator[Entry]:
        """Those with a capture id, the newest first."""
        return self._newest(query, "capture_id IS NOT NULL", most_a_file)

    def stamps(self) -> Iterator[tuple[str, str, str | None]]:
        """The source, stamp and SHA-256 of each file that --watch has answered, day by day."""
        for files in self._days(Query()):
            for file in files:
                yield from self._select(
                    file, "SELECT source, stamp, sha256 FROM entries WHERE stamp NOT NULL"
                )

    def tallies(self, query: Query) -> list[Tally]:
        """By the minute, or over many days by the quarter of an hour."""
        days = self._days(query)
        minutes = 1 if len(days) <= 2 else 15
        sql = f"""
            SELECT first, last, verdict, outcome, number, {_MODEL} FROM (
                SELECT min(unix_ms) AS first, max(unix_ms) AS last, {_VERDICT} AS verdict,
                    coalesce(error, label) AS outcome, count(*) AS number, model_key
                FROM {_TABLES} WHERE {query.where()}
                GROUP BY unix_ms / {minutes * 60_000}, model_key, outcome, verdict
            ) LEFT JOIN models USING (model_key)"""

        one_model = cache(_model)  # Or each tally would hold its own copy of the limits.
        rows = (
            row for day in days for file in day for row in self._select(file, sql, query.values())
        )
        return [
            Tally(
                from_milliseconds(first),
                from_milliseconds(last),
                one_model(tuple(model)),
                verdict,
                outcome,
                number,
                minutes,
            )
            for first, last, verdict, outcome, number, *model in rows
        ]

    def _newest(self, query: Query, condition: str, most: int) -> Iterator[Entry]:
        ending = f"{condition} ORDER BY entries.rowid DESC LIMIT {most}"
        for files in reversed(self._days(query)):
            found = [entry for file in files for _, entry in self._entries(file, query, ending)]
            yield from sorted(found, key=attrgetter("time"), reverse=True)

    def _days(self, query: Query) -> list[list[Path]]:
        """The files of each day that the query touches. One day's folder is a record too."""
        first = day_of(query.since) if query.since else ""
        last = day_of(query.until) if query.until else "9999-12-31"
        folder = self._folder
        try:
            days = [folder] if _DAY.fullmatch(folder.name) else []
            days += sorted(path for path in folder.iterdir() if _DAY.fullmatch(path.name))
            return [_files(day) for day in days if first <= day.name <= last]
        except OSError as error:
            raise RecordError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _pages(self, file: Path, query: Query) -> Iterator[Entry]:
        after = 0
        while True:
            page = self._entries(file, query, f"entries.rowid > {after} ORDER BY 1 LIMIT {_PAGE}")
            yield from (entry for _, entry in page)
            if len(page) < _PAGE:
                return
            after = page[-1][0]

    def _entries(self, file: Path, query: Query, ending: str) -> list[tuple[int, Entry]]:
        """Each with its place in the file."""
        sql = f"""
            SELECT entries.rowid, unix_ms, {_VERDICT}, {_MODEL}, {_COLUMNS}
            FROM {_TABLES} WHERE {query.where()} AND {ending}"""
        return [
            (row[0], Entry(from_milliseconds(row[1]), row[2], _decision(row[3:])))
            for row in self._select(file, sql, query.values())
        ]

    def _select(self, file: Path, sql: str, values: dict[str, Any] | None = None) -> list[Any]:
        """SQLite turns a read-only user away while the writer is changing the log's index."""
        if file in self.unreadable:
            return []
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                return _select_once(file, sql, values or {})
            except (OSError, sqlite3.Error) as error:
                if not os.path.lexists(file):  # It has just been archived.
                    return []
                cause = getattr(error, "strerror", error)
        self.unreadable[file] = f"Cannot read {file}: {cause}."
        return []


def _files(day: Path) -> list[Path]:
    try:
        return sorted(f for f in day.iterdir() if f.suffix == ".sqlite" and f.name[0] != ".")
    except FileNotFoundError:  # It has just been archived.
        return []


def _model(row: tuple[Any, ...]) -> Model | None:
    return None if row[0] is None else Model(*row)


def _decision(row: tuple[Any, ...]) -> Decision:
    stored = Decision(_model(row[:4]), *row[4:])
    if stored.defer is None:
        return stored
    return stored._replace(ood=bool(stored.ood), defer=bool(stored.defer))


def _select_once(file: Path, sql: str, values: dict[str, Any]) -> list[Any]:
    if not (access := _access(file)):
        return []
    with closing(sqlite3.connect(f"{file.as_uri()}?{access}", uri=True)) as database:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise RecordError(
                f"{file} has format version {version}, and this Demur reads up to "
                f"{FORMAT_VERSION}. Upgrade Demur."
            )
        return database.execute(sql, values).fetchall() if version else []  # 0: no tables yet.


def _access(file: Path) -> str | None:
    """So that SQLite neither makes a log nor writes to its index, as even a reader would."""
    with suppress(FileNotFoundError):
        if Path(f"{file}-wal").stat().st_size:
            return "mode=ro&readonly_shm=1" if Path(f"{file}-shm").exists() else "mode=ro"
    return "immutable=1" if file.stat().st_size > _EMPTY else None  # It is finished, or just begun.
