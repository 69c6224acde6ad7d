"""The label store: every capture's present verdict, its history, and the queues of reviewers.

It is SQLite beside the captures, or PostgreSQL for several replicas.
"""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, get_args

import sqlalchemy as sql

from demur.data.captures import UNCAPTURED, Purpose, Queue, find_capture, second_of
from demur.data.label_database import AUDITS, CAPTURES, CHUNK, HISTORY, change_captures
from demur.data.label_sync import SyncedTables, capture_row
from demur.data.verdicts import State, Verdict
from demur.errors import ConflictError

LEASE = 600.0  # Seconds for which an image stays with the reviewer who was handed it.
RECENT = timedelta(days=7)  # Audit images this young come first, or a year's would hide today's.

_C = CAPTURES.c


class Capture(NamedTuple):
    id: str
    queue: Queue
    path: Path
    answer: dict[str, Any]
    verdict: Verdict
    judged_at: float  # When its verdict last changed, or 0.


class LabelStore(SyncedTables):
    def get(self, capture_id: str) -> Capture | None:
        """Also one that another worker has just written, and not yet added."""
        query = CAPTURES.select().where(_C.id == capture_id)
        found, image = self._captures(query), find_capture(self.folder, capture_id)
        if image and image not in (each.path for each in found):
            self.add([image])
            found = self._captures(query)
        return found[0] if found else None

    def add_uncaptured(self, capture_id: str, model: str, answer: dict[str, Any]) -> Capture:
        """A place for the label of a recorded decision whose image was not kept."""
        with self._database.transaction(write=True) as connection:
            self._insert(connection, [capture_row(Path(UNCAPTURED, capture_id), model, answer)])
        return self._captures(CAPTURES.select().where(_C.id == capture_id))[0]

    def judge(
        self,
        capture_id: str,
        verdict: Verdict,
        when: float | None = None,
        replaces: float | None = None,
    ) -> tuple[float, bool]:
        """The capture's `judged_at`, and whether that is new. A repeat leaves no trace.

        With `replaces`, a ConflictError refuses a change unless that is still its `judged_at`.
        """
        query = CAPTURES.select().where(_C.id == capture_id)
        with self._writing() as connection:
            if not (row := connection.execute(query).first()):
                raise ConflictError("This image has just been deleted, to make room.")
            if (row.state, row.label) == verdict:
                return row.judged_at, False
            if replaces not in (None, row.judged_at):
                present = repr(row.label) if row.label else row.state
                raise ConflictError(f"Somebody else has changed this image to {present}.")
            self._record(connection, [row], verdict, when)
            return connection.execute(query).one().judged_at, True

    def relabel(self, label: str, verdict: Verdict) -> int:
        """Gives the verdict to every image of a class, and counts them."""
        count, query = 0, CAPTURES.select().where(_C.label == label).limit(CHUNK)
        while label != verdict.label:
            with self._writing() as connection:
                if not (rows := connection.execute(query).all()):
                    break
                self._record(connection, rows, verdict)
            count += len(rows)
        return count

    def history(self, capture_id: str) -> list[tuple[float, Verdict]]:
        query = HISTORY.select().where(HISTORY.c.capture_id == capture_id).order_by("time")
        return [(row.time, Verdict(row.state, row.label)) for row in self._database.rows(query)]

    def classes(self, known: Sequence[str]) -> list[str]:
        """The `known` ones, and then those that reviewers have added."""
        query = sql.select(_C.label).where(_C.label > "").distinct().order_by(_C.label)
        return list(dict.fromkeys([*known, *(row.label for row in self._database.rows(query))]))

    def judged(
        self,
        verdict: Verdict | None,
        disputed: bool,
        times: tuple[float, float],
        page: slice,
        good: str | None = None,
    ) -> list[Capture]:
        """The latest verdicts first. `disputed` keeps those that are not the model's answer.

        An inspection, which has a `good` class, answers by deferring a part or by passing it.
        """
        wanted = [_C.state != "waiting", _C.judged_at >= times[0], _C.judged_at < times[1]]
        wanted.append(_C.queue != UNCAPTURED)
        if verdict:
            wanted += [_C.state == verdict.state, _C.label == verdict.label]
        if disputed:
            differs = _C.label != _C.answer["label"].as_string()
            wanted += [
                _C.state != "skipped",
                (_C.label == good) == _C.deferred if good else differs,
            ]
        query = CAPTURES.select().where(*wanted).order_by(_C.judged_at.desc(), _C.id.desc())
        return self._captures(query.slice(page.start, page.stop))

    def lease(
        self, queue: Purpose, reviewer: str, models: Sequence[str] = (), count: int = 1
    ) -> list[Capture]:
        """The next images that nobody else holds. A reviewer's own come first.

        Audit images that were answered by none of the `models` test no promise, and come last.
        """
        now, current = time.time(), _C.model.in_(models)
        waiting = (_C.queue == queue) & (_C.state == "waiting") & ~_C.missing
        free, recent = _C.leased_until < now, _C.id >= f"{datetime.now(UTC) - RECENT:%Y%m%dT%H}"
        turns = [_C.reviewer == reviewer, free]
        if queue == "audit" and models:
            turns = [turns[0] & current, free & current & recent, free & current, *turns]
        leased: dict[str, Capture] = {}
        with self._database.transaction(write=True) as connection:
            while turns and len(leased) < count:
                query = CAPTURES.select().where(waiting, turns[0], _C.id.not_in(leased))
                rows = connection.execute(query.order_by(_C.priority).limit(count - len(leased)))
                if not (found := [*map(self._capture, rows)]):
                    del turns[0]
                leased |= {each.id: each for each in found if each.path.exists()}
                change_captures(
                    connection, [each.id for each in found if each.id not in leased], missing=True
                )
            change_captures(connection, list(leased), reviewer=reviewer, leased_until=now + LEASE)
        return list(leased.values())

    def hold(self, capture_ids: Sequence[str], reviewer: str, seconds: float = LEASE) -> None:
        with self._database.transaction(write=True) as connection:
            change_captures(
                connection, capture_ids, reviewer=reviewer, leased_until=time.time() + seconds
            )

    def counts(self) -> dict[Purpose, dict[State, int]]:
        counts = {queue: dict.fromkeys(get_args(State), 0) for queue in get_args(Purpose)}
        query = sql.select(_C.queue, _C.state, sql.func.count()).group_by(_C.queue, _C.state)
        for queue, state, count in self._database.rows(
            query.where(~_C.missing | (_C.state != "waiting"))
        ):
            counts.get(queue, {})[state] = count
        return counts

    def audit_size(self, models: Sequence[str]) -> tuple[int, int | None]:
        """How many audit images these bundles have had, and when the first came."""
        rows = self._database.rows(AUDITS.select().where(AUDITS.c.model.in_(models)))
        began = min((second_of(row.first_id) for row in rows), default=None)
        return sum(row.accepted + row.deferred for row in rows), began

    def evict(self, queue: Purpose, spared: int, delete: Callable[[Path], bool]) -> bool:
        """Offers `delete` some of the oldest images that never had a verdict, while it takes them.

        True if it may want more. No reviewer holds them, and none can label them meanwhile. The
        newest are `spared`, or in a folder full of labelled images none would live to be labelled.
        """
        unseen = (_C.queue == queue) & (_C.judged_at == 0) & (_C.leased_until < time.time())
        query = sql.select(_C.id, _C.file).where(unseen).order_by(_C.judged_at, _C.id)
        with self._writing() as connection:
            count = connection.scalar(sql.select(sql.func.count()).where(unseen)) or 0
            query = query.limit(max(0, min(CHUNK, count - spared)))
            gone = [
                row.id for row in connection.execute(query).all() if delete(self.folder / row.file)
            ]
            connection.execute(CAPTURES.delete().where(_C.id.in_(gone)))
        return len(gone) == CHUNK

    def _captures(self, query: sql.Executable) -> list[Capture]:
        return [*map(self._capture, self._database.rows(query))]

    def _capture(self, row: Any) -> Capture:
        verdict = Verdict(row.state, row.label)
        return Capture(
            row.id, row.queue, self.folder / row.file, row.answer, verdict, row.judged_at
        )
