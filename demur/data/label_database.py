"""The label store's tables, in SQLite or PostgreSQL, and transactions that never wait for long."""

import os
import re
import socket
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, Text, func
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from demur.data.captures import DATABASE, Location
from demur.data.verdicts import JournalEntry
from demur.errors import DemurError, StoreError

Item = TypeVar("Item")

CHUNK = 500  # Rows in one transaction.
TIMEOUT = 5  # Seconds for a transaction.
LONG_TIMEOUT = 600  # For one that goes through every row.

_SCHEMA = sql.MetaData()
CAPTURES = sql.Table(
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
    Column("position", BigInteger, nullable=False, server_default="0"),  # As in the journal.
    Column("judged_at", Double, nullable=False, server_default="0"),
    sql.Index("demur_queues", "queue", "state", "missing", "priority"),
    sql.Index("demur_audits", "model", "queue", "id"),
    sql.Index("demur_classes", "label"),
    sql.Index("demur_leases", "reviewer"),
    sql.Index("demur_verdicts", "judged_at", "id"),
)
HISTORY = sql.Table(
    "demur_history",
    _SCHEMA,
    Column("number", Integer, primary_key=True),
    Column("capture_id", Text, nullable=False, index=True),
    Column("state", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("time", Double, nullable=False),
)
AUDITS = sql.Table(  # For each bundle. Images that were since deleted still count.
    "demur_audit_sizes",
    _SCHEMA,
    Column("model", Text, primary_key=True),
    Column("accepted", BigInteger, nullable=False),
    Column("deferred", BigInteger, nullable=False),
    Column("first_id", Text, nullable=False),
)
JOURNALS = sql.Table(
    "demur_journals",
    _SCHEMA,
    Column("id", Text, primary_key=True),
    Column("applied", BigInteger, nullable=False),  # So many of its bytes are in these tables.
)

_C = CAPTURES.c
# These two need only the columns of the first release.
_AUDIT_SIZES = (
    sql.select(
        _C.model,
        func.count().filter(~_C.deferred).label("accepted"),
        func.count().filter(_C.deferred).label("deferred"),
        func.min(_C.id).label("first_id"),
    )
    .where(_C.queue == "audit")
    .group_by(_C.model)
)
_POSITIONS = (
    sql.select(
        _C.id, func.row_number().over(partition_by=_C.model, order_by=_C.id).label("position")
    )
    .where(_C.queue == "audit")
    .subquery()
)


class Database:
    """Any thread may use it. Nothing connects before the first transaction."""

    def __init__(self, folder: Path, url: str | None = None, read_only: bool = False) -> None:
        self.schema: str | None = None
        self._engine = _postgresql(url) if url else _sqlite(folder / DATABASE, read_only)
        self.is_sqlite = not url
        self.insert = sqlite.insert if self.is_sqlite else postgresql.insert
        where = self._engine.url
        self.name = f"PostgreSQL, database {where.database!r}" if url else DATABASE

    def use_schema(self, location: Location) -> None:
        """In PostgreSQL, each model of `--models` has its own, and so has each further folder."""
        name = location.key + location.suffix
        plain = re.sub(r"\W", "_", name.lower(), flags=re.ASCII)[:40]
        schema = f"demur_{plain}_{zlib.crc32(name.encode()):08x}"
        self.schema = schema if name and not self.is_sqlite else None

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, write: bool = False, long: bool = False) -> Iterator[sql.Connection]:
        """Those that `write` take turns, across processes and machines."""
        try:
            with self._engine.connect() as connection:
                if self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield connection
                    connection.commit()
                    return
                with _time_limit(connection, LONG_TIMEOUT if long else TIMEOUT):
                    if self.schema:
                        connection.exec_driver_sql(f"SET LOCAL search_path = {self.schema}")
                    if write:
                        connection.execute(
                            sql.select(func.pg_advisory_xact_lock(func.hashtext("demur")))
                        )
                    yield connection
                    connection.commit()
        except (SQLAlchemyError, OSError) as error:
            # The driver's own first line, without the statement and its parameters.
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            if "readonly" in cause:
                cause += (
                    f". This user must be able to write {DATABASE}, and any -wal and -shm of it"
                )
            raise StoreError(cause) from error

    def rows(self, query: sql.Executable) -> Sequence[Any]:
        with self.transaction() as connection:
            return connection.execute(query).all()

    def set_up(self) -> None:
        """Makes the tables, or brings those of the first release up to date."""
        with self.transaction() as connection:
            if self.is_sqlite:  # A write-ahead log's files belong to whoever opened it last.
                connection.exec_driver_sql("COMMIT")
                connection.exec_driver_sql("PRAGMA journal_mode = DELETE")
            tables = set(sql.inspect(connection).get_table_names())
        if tables.issuperset(_SCHEMA.tables):
            return
        with self.transaction(write=True, long=True) as connection:
            if self.schema:
                connection.execute(sql.schema.CreateSchema(self.schema, if_not_exists=True))
            if CAPTURES.name not in tables or HISTORY.name not in tables:  # The rest is void.
                _SCHEMA.drop_all(connection, [AUDITS, JOURNALS])
            _SCHEMA.create_all(connection)
            columns = sql.inspect(connection).get_columns(CAPTURES.name)
            if _C.position.name not in (column["name"] for column in columns):
                _migrate(connection)
            if not connection.execute(AUDITS.select().limit(1)).first():
                connection.execute(AUDITS.insert().from_select(AUDITS.c.keys(), _AUDIT_SIZES))

    def entries(self) -> Iterator[JournalEntry]:
        """Every verdict so far, as the journal has them. It reads a store of any release."""
        query = (
            sql.select(_C.id, _C.queue, _C.file, _C.model, _C.answer)
            .add_columns(HISTORY.c.state, HISTORY.c.label, HISTORY.c.time)
            .add_columns(func.coalesce(_POSITIONS.c.position, 0).label("position"))
            .join(HISTORY, HISTORY.c.capture_id == _C.id)
            .outerjoin(_POSITIONS, _POSITIONS.c.id == _C.id)
            .order_by(HISTORY.c.number)
        )
        with self.transaction(long=True) as connection:
            sizes = {row.model: row[1:3] for row in connection.execute(_AUDIT_SIZES)}
            for row in connection.execute(query.execution_options(yield_per=1000)):
                yield JournalEntry(**row._mapping, audited=sizes.get(row.model, (0, 0)))


def change_captures(
    connection: sql.Connection, capture_ids: Iterable[str], **values: object
) -> None:
    for chunk in in_chunks(capture_ids):
        connection.execute(CAPTURES.update().where(_C.id.in_(chunk)), values)


def in_chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, CHUNK)), [])


def _migrate(connection: sql.Connection) -> None:
    for column in (_C.position, _C.judged_at):
        definition = sql.schema.CreateColumn(column).compile(connection)
        connection.exec_driver_sql(f"ALTER TABLE {CAPTURES.name} ADD COLUMN {definition}")
    last = sql.select(func.max(HISTORY.c.time)).where(HISTORY.c.capture_id == _C.id)
    connection.execute(CAPTURES.update().values(judged_at=func.coalesce(last.scalar_subquery(), 0)))
    numbered = CAPTURES.update().where(_C.id == _POSITIONS.c.id)
    connection.execute(numbered.values(position=_POSITIONS.c.position))
    for index in CAPTURES.indexes:
        index.create(connection, checkfirst=True)


def _sqlite(file: Path, read_only: bool) -> sql.Engine:
    """With no pool, since an open connection would go on writing to a file that was deleted."""
    flags = {"uri": "true"}
    if read_only:  # Even a reader of the first release's store would leave files beside it.
        has_log = file.with_name(f"{file.name}-wal").exists()
        flags |= {"mode": "ro"} if has_log else {"immutable": "1"}
    url = sql.URL.create("sqlite", database=file.absolute().as_uri(), query=flags)
    return sql.create_engine(url, connect_args={"timeout": TIMEOUT}, poolclass=sql.NullPool)


def _postgresql(url: str) -> sql.Engine:
    try:
        return sql.create_engine(
            sql.make_url(url).set(drivername="postgresql+psycopg"),
            connect_args={"connect_timeout": TIMEOUT},
        )
    except ModuleNotFoundError:
        raise DemurError("--review-database needs: pip install 'demur[postgres]'") from None
    except (SQLAlchemyError, ValueError):  # Their words may hold the password.
        raise DemurError("--review-database is not a valid URL.") from None


@contextmanager
def _time_limit(connection: sql.Connection, seconds: int) -> Iterator[None]:
    """The server keeps it for a locked table. A server that is frozen has its connection cut."""
    with socket.socket(fileno=os.dup(connection.connection.fileno())) as line:
        timer = threading.Timer(seconds + 1, line.shutdown, [socket.SHUT_RDWR])
        timer.daemon = True
        timer.start()
        try:
            limits = ("statement_timeout", "idle_in_transaction_session_timeout")
            connection.execute(
                sql.select(*(func.set_config(n, f"{seconds}s", True) for n in limits))
            )
            yield
        finally:
            timer.cancel()
            timer.join()
