"""How the label store follows the capture folder: its images, and its journal of verdicts.

So a store that is new, was deleted or was down catches up by itself.
"""

import logging
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args

import sqlalchemy as sql
from filelock import FileLock

from demur.data.captures import (
    DATABASE,
    FIRST_RELEASE_LOCK,
    LOCATION,
    Location,
    Purpose,
    is_from_before_journals,
    list_captures,
    random_bits,
    read_record,
)
from demur.data.label_database import (
    AUDITS,
    CAPTURES,
    CHUNK,
    HISTORY,
    JOURNALS,
    LONG_TIMEOUT,
    Database,
    change_captures,
    in_chunks,
)
from demur.data.verdicts import Journal, JournalEntry, Verdict
from demur.errors import StoreError

_C = CAPTURES.c

logger = logging.getLogger(__name__)


class SyncedTables:
    """Any thread of any process may use them. A method that has returned has committed.

    Each raises StoreError while the store fails, and may go on to until `open` is called again.
    """

    def __init__(self, folder: Path, url: str | None = None, key: str | None = None) -> None:
        """`key` is that of the folder's model. Without one, the folder's record gives it."""
        self.folder, self._key = folder, Location.read(folder).key if key is None else key
        self._database = Database(folder, url)
        self._location, self._was_open = Location(), False
        self._journal = Journal(folder)

    def open(self) -> None:
        """Brings the store up to date with the folder, and the folder's journal with the store."""
        try:
            with FileLock(self.folder / f"{LOCATION}.lock", timeout=LONG_TIMEOUT):
                self._refuse_to_miss_labels()
                if not self._database.is_sqlite and (self.folder / DATABASE).exists():
                    self._move_from_sqlite()
                self._find_tables()
                self._index()
                self._repair_journal()
        except OSError as error:
            raise StoreError(str(error)) from error
        self.check()

    def close(self) -> None:
        self._database.close()

    def used_elsewhere(self) -> str | None:
        """The store that this folder was last served with, if that is another."""
        name = Location.read(self.folder).store
        return name if name not in ("", self._database.name) else None

    def check(self) -> None:
        """That a verdict could be written now."""
        with self._writing() as connection:
            for table in (CAPTURES, HISTORY):
                connection.execute(table.delete().where(sql.false()))

    def add(self, images: Iterable[Path]) -> None:
        """Any that it knows are passed over. One in both folders may come twice, in any order."""
        for chunk in in_chunks(images):
            rows = [
                capture_row(image, *record) for image in chunk if (record := read_record(image))
            ]
            with self._database.transaction(write=True) as connection:
                self._insert(connection, rows)

    def _find_tables(self) -> None:
        """Those that no other folder has, following this one's journal."""
        last = Location.read(self.folder)._replace(store=self._database.name)
        if not self._journal.identity() and last.key != self._key and self._was_reviewed():
            self._join_at(last)  # Its labels are only there.
        suffix = last.suffix or self._location.suffix
        if not self._join_at(location := Location(last.store, self._key, suffix)):
            self._join_at(location._replace(suffix=secrets.token_hex(4)))
            logger.warning(
                "Another capture folder uses this database, so %s gets the schema %s.",
                self.folder,
                self._database.schema,
            )
        self._location.save(self.folder)
        self._was_open = True

    def _was_reviewed(self) -> bool:
        return (self.folder / LOCATION).exists() or is_from_before_journals(self.folder)

    def _join_at(self, location: Location) -> bool:
        self._location = location
        self._database.use_schema(location)
        return self._join_journal(self._database)

    def _refuse_to_miss_labels(self) -> None:
        """The first release left its lock, and no other sign that the labels are in PostgreSQL."""
        lock, has_sqlite = self.folder / FIRST_RELEASE_LOCK, (self.folder / DATABASE).exists()
        if self._database.is_sqlite and is_from_before_journals(self.folder) and not has_sqlite:
            raise StoreError(
                "This folder's labels are in PostgreSQL: give --review-database at least once. "
                f"If they are not, delete {lock}."
            )

    def _repair_journal(self) -> None:
        [(verdicts,)] = self._database.rows(sql.select(sql.func.count()).select_from(HISTORY))
        if (lost := verdicts - self._journal.whole_lines()) > 0:
            logger.warning(
                "%s lacks %d verdicts, which the store now gives back.", self._journal.path, lost
            )
            self._journal.append(self._database.entries())

    def _move_from_sqlite(self) -> None:
        with closing(Database(self.folder)) as earlier:
            self._join_journal(earlier)
        (self.folder / DATABASE).replace(self.folder / f"{DATABASE}.moved")

    def _join_journal(self, database: Database) -> bool:
        """A store that has not followed this journal may have verdicts that the journal lacks.

        False if its tables are another folder's. Of two that start at once, one gets them.
        """
        database.set_up()
        with database.transaction() as connection:
            if self._applied(connection) is not None:
                return True
        with database.transaction(write=True, long=True) as connection:
            if not database.is_sqlite and self._is_another_folders(connection):
                return False
            (self._journal.append if self._journal.identity() else self._journal.create)(
                database.entries()
            )
            journal, _ = self._journal.identity() or ("", 0)
            connection.execute(JOURNALS.delete().where(JOURNALS.c.id == journal))
            connection.execute(JOURNALS.insert(), {"id": journal, "applied": 0})
        return True

    def _is_another_folders(self, connection: sql.Connection) -> bool:
        """The tables are in use, and nothing says that this folder has used them."""
        journals = connection.scalars(sql.select(JOURNALS.c.id)).all()
        if not (journals or connection.scalar(sql.select(_C.id).limit(1))):
            return False
        if identity := self._journal.identity():
            has_used = identity[0] in journals
        elif is_from_before_journals(self.folder) and not journals:
            has_used = True
        else:  # Its journal was lost.
            has_used = self._was_open or Location.read(self.folder) == self._location
        names = (islice(list_captures(self.folder, each), CHUNK) for each in get_args(Purpose))
        ids = [name.partition(".")[0] for name in chain(*names)]
        return not (has_used or connection.scalar(sql.select(_C.id).where(_C.id.in_(ids)).limit(1)))

    def _index(self) -> None:
        """Adds the folder's captures that it does not know, the oldest first."""
        for purpose in get_args(Purpose):
            unknown: list[str] = []
            for names in in_chunks(list_captures(self.folder, purpose)):
                ids = {name.partition(".")[0]: name for name in names}
                query = sql.select(_C.id, _C.queue, _C.missing).where(_C.id.in_(ids))
                known = [
                    row for row in self._database.rows(query) if row.queue in (purpose, "audit")
                ]
                unknown += [ids[each] for each in ids.keys() - {row.id for row in known}]
                if back := [row.id for row in known if row.missing and row.queue == purpose]:
                    with self._database.transaction(write=True) as connection:
                        change_captures(connection, back, missing=False)
            self.add(self.folder / purpose / name for name in sorted(unknown))

    def _insert(self, connection: sql.Connection, rows: list[dict[str, Any]]) -> None:
        """Each new audit image takes the next position of its bundle."""
        query = sql.select(_C.id, _C.queue).where(_C.id.in_([row["id"] for row in rows]))
        queues, new = {row.id: row.queue for row in connection.execute(query)}, {}
        sizes = _audit_sizes(connection, {row["model"] for row in rows})
        for row in rows:
            if queues.get(row["id"]) not in (row["queue"], "audit"):
                queues[row["id"]], new[row["id"]] = row["queue"], row
                if row["queue"] == "audit":
                    size = sizes.setdefault(row["model"], _no_audit(row["model"], row["id"]))
                    size["deferred" if row["deferred"] else "accepted"] += 1
                    row["position"] = size["accepted"] + size["deferred"]
        self._upsert(connection, CAPTURES, new.values(), "queue", "file", "priority", "position")
        if new:
            self._upsert(connection, AUDITS, sizes.values(), "accepted", "deferred")

    @contextmanager
    def _writing(self) -> Iterator[sql.Connection]:
        """A transaction in which the tables have every verdict of the journal."""
        while True:
            with self._database.transaction(write=True) as connection:
                if self._apply_journal(connection) < CHUNK:
                    yield connection
                    return

    def _record(
        self,
        connection: sql.Connection,
        rows: Sequence[Any],
        verdict: Verdict,
        when: float | None = None,
    ) -> None:
        sizes = _audit_sizes(connection, {row.model for row in rows})
        audited = {model: (size["accepted"], size["deferred"]) for model, size in sizes.items()}
        self._journal.append(
            JournalEntry(
                **{**row._mapping, **verdict._asdict()},
                time=max(when or time.time(), row.judged_at + 0.001),  # Replicas' clocks differ.
                audited=audited.get(row.model, (0, 0)),
            )
            for row in rows
        )
        self._apply_journal(connection)

    def _applied(self, connection: sql.Connection) -> tuple[str, int] | None:
        """The journal's id, and how far the tables have followed it, if they do."""
        journal, size = self._journal.identity() or ("", 0)
        applied = connection.scalar(sql.select(JOURNALS.c.applied).where(JOURNALS.c.id == journal))
        return None if applied is None or applied > size else (journal, applied)

    def _apply_journal(self, connection: sql.Connection) -> int:
        """The next few entries, which it counts. One that it has had before changes nothing."""
        if not (applied := self._applied(connection)):
            raise StoreError(f"The store or {self._journal.path.name} is new")
        if not (read := list(islice(self._journal.read(applied[1]), CHUNK))):
            return 0
        entries = sorted((entry for entry, _ in read), key=lambda entry: entry.time)
        ids = [entry.id for entry in entries]
        query = sql.select(HISTORY.c.capture_id, HISTORY.c.time).where(
            HISTORY.c.capture_id.in_(ids)
        )
        had = {tuple(row) for row in connection.execute(query)}
        sizes = _audit_sizes(connection, {entry.model for entry in entries})
        history, latest = {}, {}
        for entry in entries:
            verdict = entry.verdict._asdict()
            if (entry.id, entry.time) not in had:
                history[entry.id, entry.time] = {
                    "capture_id": entry.id,
                    "time": entry.time,
                    **verdict,
                }
            row = capture_row(self.folder / entry.file, entry.model, entry.answer)
            latest[entry.id] = row | verdict | {"position": entry.position, "judged_at": entry.time}
            if entry.queue == "audit":
                size = sizes.setdefault(entry.model, _no_audit(entry.model, entry.id))
                for side, count in zip(("accepted", "deferred"), entry.audited, strict=True):
                    size[side] = max(size[side], count)
        if history:
            connection.execute(HISTORY.insert(), list(history.values()))
        self._upsert(connection, CAPTURES, latest.values(), "state", "label", "judged_at")
        self._upsert(connection, AUDITS, sizes.values(), "accepted", "deferred")
        connection.execute(
            JOURNALS.update().where(JOURNALS.c.id == applied[0]), {"applied": read[-1][1]}
        )
        return len(read)

    def _upsert(
        self,
        connection: sql.Connection,
        table: sql.Table,
        rows: Iterable[dict[str, Any]],
        *changed: str,
    ) -> None:
        """A verdict replaces none that is later."""
        insert = self._database.insert(table)
        is_later = insert.excluded.judged_at >= _C.judged_at if "judged_at" in changed else None
        values = {name: insert.excluded[name] for name in changed}
        if rows := list(rows):
            connection.execute(
                insert.on_conflict_do_update(
                    index_elements=table.primary_key, set_=values, where=is_later
                ),
                rows,
            )


def _audit_sizes(connection: sql.Connection, models: set[str]) -> dict[str, dict[str, Any]]:
    rows = connection.execute(AUDITS.select().where(AUDITS.c.model.in_(models)))
    return {row.model: row._asdict() for row in rows}


def _no_audit(model: str, first_id: str) -> dict[str, Any]:
    return {"model": model, "accepted": 0, "deferred": 0, "first_id": first_id}


def capture_row(image: Path, model: str, answer: dict[str, Any]) -> dict[str, Any]:
    """Audit images wait in the random order of their ids, and the others by margin sampling."""
    capture_id, queue = image.name.partition(".")[0], image.parent.name
    margin = answer.get("ood_p_value", 0)  # With one class, the likeliest defect comes first.
    if likeliest := answer.get("probabilities"):
        margin = likeliest[0]["probability"] - likeliest[1]["probability"]
    return {
        "id": capture_id,
        "queue": queue,
        "file": f"{queue}/{image.name}",
        "model": model,
        "answer": answer,
        "deferred": answer["defer"],
        "priority": random_bits(capture_id) / 16**12 if queue == "audit" else margin,
        "position": 0,
    }
