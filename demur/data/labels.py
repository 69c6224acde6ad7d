"""The label store: every capture's present verdict, its history, and the queues of reviewers.

It is SQLite beside the captures, or PostgreSQL for several replicas.
"""

import difflib
import json
import time
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import sqlalchemy as sql
from filelock import FileLock
from sqlalchemy import JSON, Boolean, Column, Double, Integer, Text, func
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from demur.data.captures import CAPTURE_ID, DATABASE, Purpose
from demur.errors import DataError, DemurError, UnavailableError
from demur.images.files import printable
from demur.promises.eligibility import in_proportion
from demur.promises.evidence import FOREIGN_LABEL, SKIPPED_LABEL
from demur.tensors import Integers, Mask

State = Literal["waiting", "labelled", "foreign", "skipped"]

LEASE = 600.0  # Seconds for which an image stays with the reviewer who was handed it.
MAX_CLASS_NAME = 200

_TIMEOUT = 10  # Seconds.
_SET_UP = {
    "sqlite": "PRAGMA journal_mode = WAL",  # So that no reader holds up the writer.
    "postgresql": "SELECT pg_advisory_xact_lock(hashtext('demur'))",  # Replicas start together.
}

_SCHEMA = sql.MetaData()
_CAPTURES = sql.Table(
    "demur_captures",
    _SCHEMA,
    Column("id", Text, primary_key=True),
    Column("queue", Text, nullable=False),  # An image that is in both folders is in `audit`.
    Column("file", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("answer", JSON, nullable=False),
    Column("deferred", Boolean, nullable=False),
    Column("priority", Double, nullable=False),  # The lowest is reviewed first.
    Column("state", Text, nullable=False, default="waiting"),
    Column("label", Text, nullable=False, default=""),
    Column("missing", Boolean, nullable=False, default=False),  # Its file was moved away.
    Column("reviewer", Text, nullable=False, default=""),
    Column("leased_until", Double, nullable=False, default=0),
    sql.Index("demur_queues", "queue", "state", "missing", "priority"),
    sql.Index("demur_audits", "model", "queue", "id"),
    sql.Index("demur_classes", "label"),
)
_HISTORY = sql.Table(
    "demur_history",
    _SCHEMA,
    Column("number", Integer, primary_key=True),
    Column("capture_id", Text, nullable=False, index=True),
    Column("state", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("time", Double, nullable=False),
)
_C = _CAPTURES.c
_priority = attrgetter("priority")


class Verdict(NamedTuple):
    state: State
    label: str = ""

    @property
    def name(self) -> str:
        """As a label of a data set."""
        return {"foreign": FOREIGN_LABEL, "skipped": SKIPPED_LABEL}.get(self.state, self.label)


class Capture(NamedTuple):
    id: str
    queue: Purpose
    path: Path
    answer: dict[str, Any]
    verdict: Verdict
    model: str  # The id of the bundle that answered.


class Audit(NamedTuple):
    judged: list[Capture]  # Those that have a verdict, oldest first.
    positions: Integers  # Theirs among all, from 1 for the first captured.
    fair: Mask  # Which of them are a fair draw.
    captured: int


class LabelStore:
    """Any thread of any process may use it. A method that has returned has committed."""

    def __init__(self, folder: Path, url: str | None = None, only_to_read: bool = False) -> None:
        """It takes in the captures that it does not know, such as those from before it was made."""
        self.folder = folder
        try:
            self._engine = _connect(folder, url)
            if only_to_read:
                self._rows(_CAPTURES.select().limit(1))
                return
            with FileLock(folder / ".labels.lock"):
                with self._engine.begin() as database:
                    database.execute(sql.text(_SET_UP[self._engine.name]))
                    _SCHEMA.create_all(database)
                self._index()
        except (OSError, ValueError, SQLAlchemyError, UnavailableError) as error:
            where = "--review-database" if url else folder / DATABASE
            raise DemurError(f"Cannot open {where}: {_cause(error)}") from None

    def close(self) -> None:
        self._engine.dispose()

    def add(self, image: Path, record: Mapping[str, Any]) -> None:
        self._insert([_row(image, record)])

    def get(self, capture_id: str) -> Capture | None:
        if not CAPTURE_ID.fullmatch(capture_id):
            return None
        return next(iter(self._captures(_CAPTURES.select().where(_C.id == capture_id))), None)

    def judged(self) -> list[Capture]:
        return self._captures(_CAPTURES.select().where(_C.state != "waiting"))

    def judge(self, capture_id: str, verdict: Verdict, when: float | None = None) -> None:
        """A verdict that changes nothing leaves no trace."""
        differs = (_C.state != verdict.state) | (_C.label != verdict.label)
        change = _CAPTURES.update().where(_C.id == capture_id, differs)
        with self._transaction() as database:
            if database.execute(change, verdict._asdict()).rowcount:
                entry = {"capture_id": capture_id, "time": when or time.time(), **verdict._asdict()}
                database.execute(_HISTORY.insert(), entry)

    def history(self, capture_id: str) -> list[tuple[float, Verdict]]:
        query = _HISTORY.select().where(_HISTORY.c.capture_id == capture_id).order_by("number")
        return [(row.time, Verdict(row.state, row.label)) for row in self._rows(query)]

    def classes(self, known: Sequence[str]) -> list[str]:
        """The `known` ones, and then those that reviewers have added."""
        query = sql.select(_C.label).where(_C.label > "").distinct().order_by(_C.label)
        return list(dict.fromkeys([*known, *(row.label for row in self._rows(query))]))

    def lease(
        self, queue: Purpose, reviewer: str, count: int = 1, seconds: float = LEASE
    ) -> list[Capture]:
        """The next images that nobody else holds. A reviewer's own come first."""
        while True:
            now, waiting = time.time(), (_C.queue == queue) & (_C.state == "waiting") & ~_C.missing
            leased: list[Capture] = []
            for held in (_C.reviewer == reviewer, _C.leased_until < now):
                ids = sql.select(_C.id).where(waiting, held).order_by(_C.priority)
                ids = ids.limit(count - len(leased)).with_for_update(skip_locked=True)
                # Materialised, or PostgreSQL may run it again and lease more than the limit.
                chosen = ids.cte(nesting=True).prefix_with("MATERIALIZED", dialect="postgresql")
                take = _CAPTURES.update().where(_C.id.in_(sql.select(chosen)))
                take = take.values(reviewer=reviewer, leased_until=now + seconds)
                leased += self._captures(take.returning(_CAPTURES))
            if not (gone := [each.id for each in leased if not each.path.exists()]):
                return leased
            with self._transaction() as database:
                database.execute(_CAPTURES.update().where(_C.id.in_(gone)), {"missing": True})

    def reserve(self, capture_id: str, reviewer: str) -> None:
        lease = {"reviewer": reviewer, "leased_until": time.time() + LEASE}
        with self._transaction() as database:
            database.execute(_CAPTURES.update().where(_C.id == capture_id), lease)

    def counts(self) -> dict[Purpose, dict[State, int]]:
        counts = {queue: dict.fromkeys(get_args(State), 0) for queue in get_args(Purpose)}
        query = sql.select(_C.queue, _C.state, func.count()).group_by(_C.queue, _C.state)
        for queue, state, count in self._rows(query.where(~_C.missing | (_C.state != "waiting"))):
            counts[queue][state] = count
        return counts

    def audit(self, models: Sequence[str] = ()) -> Audit:
        drawn = (_C.queue == "audit") & (_C.model.in_(models) if models else sql.true())
        position = func.row_number().over(order_by=_C.id).label("position")
        places = sql.select(_C.id, position).where(drawn).subquery()
        query = sql.select(_CAPTURES, places.c.position).join(places, places.c.id == _C.id)
        rows = self._rows(query.where(_C.state != "waiting").order_by(_C.id))
        sizes = self._rows(sql.select(_C.deferred, func.count()).where(drawn).group_by(_C.deferred))
        deferred, draw, positions = (
            np.array([getattr(row, name) for row in rows])
            for name in ("deferred", "priority", "position")
        )
        fair = in_proportion(deferred, draw, dict(sizes))
        return Audit([*map(self._capture, rows)], positions, fair, sum(n for _, n in sizes))

    def latest_audit(self, count: int) -> list[Capture]:
        """With a verdict or without."""
        query = _CAPTURES.select().where(_C.queue == "audit").order_by(_C.id.desc())
        return self._captures(query.limit(count))

    def _index(self) -> None:
        known = {row.id: row for row in self._rows(sql.select(_C.id, _C.file, _C.missing))}
        rows: dict[str, dict[str, Any]] = {}
        for purpose in get_args(Purpose):
            for image in (self.folder / purpose).glob(f"*.{purpose}.*"):
                name = image.name.partition(".")[0]
                is_new = name not in known and name not in rows and CAPTURE_ID.fullmatch(name)
                if is_new and image.suffix != ".json":
                    with suppress(OSError, ValueError, LookupError, TypeError):  # No whole record.
                        rows[name] = _row(
                            image, json.loads(image.with_suffix(".json").read_bytes())
                        )
        back = [r.id for r in known.values() if r.missing and (self.folder / r.file).exists()]
        with self._transaction() as database:
            for capture_id in back:
                database.execute(_CAPTURES.update().where(_C.id == capture_id), {"missing": False})
        if rows:
            self._insert(list(rows.values()))

    def _insert(self, rows: list[dict[str, Any]]) -> None:
        """An image in both folders comes twice, and in either order."""
        dialect = sqlite if self._engine.name == "sqlite" else postgresql
        insert = dialect.insert(_CAPTURES)
        to_audit = {name: insert.excluded[name] for name in ("queue", "file", "priority")}
        is_audit = insert.excluded.queue == "audit"
        with self._transaction() as database:
            database.execute(
                insert.on_conflict_do_update(index_elements=[_C.id], set_=to_audit, where=is_audit),
                rows,
            )

    def _captures(self, statement: sql.Executable) -> list[Capture]:
        return [self._capture(row) for row in sorted(self._rows(statement), key=_priority)]

    def _capture(self, row: Any) -> Capture:
        verdict = Verdict(row.state, row.label)
        return Capture(row.id, row.queue, self.folder / row.file, row.answer, verdict, row.model)

    def _rows(self, statement: sql.Executable) -> Sequence[Any]:
        with self._transaction() as database:
            return database.execute(statement).all()

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as database:
                yield database
        except SQLAlchemyError as error:
            raise UnavailableError("fault", "The label store does not answer.", 5) from error


def _connect(folder: Path, url: str | None) -> sql.Engine:
    if url is None:
        file = sql.URL.create("sqlite", database=str(folder.absolute() / DATABASE))
        return sql.create_engine(file, connect_args={"timeout": _TIMEOUT})
    try:
        return sql.create_engine(
            sql.make_url(url).set(drivername="postgresql+psycopg"),
            connect_args={"connect_timeout": _TIMEOUT // 2, "tcp_user_timeout": 1000 * _TIMEOUT},
            pool_pre_ping=True,
        )
    except ModuleNotFoundError:
        raise DemurError("--review-database needs: pip install 'demur[postgres]'") from None


def _cause(error: BaseException) -> str:
    """The driver's own first line, without the statement and its parameters."""
    cause = error.__cause__ if isinstance(error, UnavailableError) else error
    return str(getattr(cause, "orig", cause)).strip().splitlines()[0]


def _row(image: Path, record: Mapping[str, Any]) -> dict[str, Any]:
    """Audit images wait in the random order of their ids, and the others by margin sampling."""
    capture_id, queue, answer = image.name.partition(".")[0], image.parent.name, record["answer"]
    margin = answer["ood_p_value"]  # With one class, the likeliest defect comes first.
    if answer["probabilities"]:
        margin = (
            answer["probabilities"][0]["probability"] - answer["probabilities"][1]["probability"]
        )
    return {
        "id": capture_id,
        "queue": queue,
        "file": f"{queue}/{image.name}",
        "model": record.get("bundle", answer["model"]),
        "answer": answer,
        "deferred": answer["defer"],
        "priority": int(capture_id[-12:], 16) / 16**12 if queue == "audit" else margin,
    }


def checked_label(text: str, classes: Sequence[str], may_be_new: bool, how_to_add: str) -> str:
    """The class that `text` names. One that is new must be meant, and not a typing error."""
    label = unicodedata.normalize("NFC", text).strip()
    if label in classes:
        return label
    if twins := [name for name in classes if name.casefold() == label.casefold() and name[1:]]:
        raise DataError(f"There is no class {label!r}. It is spelled {twins[0]!r}.")
    if label.casefold() == "foreign":
        raise DataError('"foreign" is no class. For an image of none, send "foreign": true.')
    if not label or len(label) > MAX_CLASS_NAME or printable(label) != label:
        raise DataError(f"A class's name has 1 to {MAX_CLASS_NAME} printable characters.")
    if not may_be_new:
        close = difflib.get_close_matches(label, classes)
        guess = f" Perhaps {' or '.join(map(repr, close))}." if close else ""
        raise DataError(f"There is no class {label!r}.{guess} To add it, {how_to_add}.")
    return label
