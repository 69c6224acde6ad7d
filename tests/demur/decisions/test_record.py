import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from demur.decisions.record import Decision, RecordWriter
from demur.decisions.search import Query, RecordReader
from demur.errors import RecordError
from tests.conftest import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "record-1"
MIDNIGHT = datetime(2027, 2, 1, tzinfo=UTC)
SECOND = timedelta(seconds=1)

WRITER = """
import itertools, pathlib, sys
from demur.decisions.record import Decision, RecordWriter
record = RecordWriter(pathlib.Path(sys.argv[1]))
for batch in itertools.count():
    record.write([Decision(part=f"{sys.argv[2]}-{batch}-{n}") for n in range(3)])
    print(batch, flush=True)
"""
NOBODY = """
import os, pathlib, sys
from demur.decisions.search import Query, RecordReader
if not os.getuid():
    os.setuid(65534)
print(*(entry.decision.part for entry in RecordReader(pathlib.Path(sys.argv[1])).find(Query())))
"""


@pytest.fixture
def writer(tmp_path):
    with closing(RecordWriter(tmp_path)) as writer:
        yield writer


def parts(folder, **query):
    return [entry.decision.part for entry in RecordReader(folder).find(Query(**query))]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_writer(folder, name):
    return subprocess.Popen([sys.executable, "-c", WRITER, folder, name], stdout=subprocess.PIPE)


def test_every_field_comes_back_and_other_tools_read_it(tmp_path, writer, model):
    answer = Decision(model, "007", "ab", "1e3", 0.25, False, True, "a|b", None, "s", "r", "c", "t")
    refusal = Decision(part="'; DROP TABLE entries --\0", error="damaged_image")
    writer.write([answer, refusal], MIDNIGHT)
    writer.write([answer], MIDNIGHT + SECOND / 1000)
    assert list(RecordReader(tmp_path).find(Query(until=MIDNIGHT + SECOND / 1000))) == [
        (MIDNIGHT, "deferred", answer),
        (MIDNIGHT, "refused", refusal),
    ]
    writer.close()
    [file] = contents(tmp_path)
    with closing(sqlite3.connect(file)) as database:
        rows = database.execute("SELECT time, model_name FROM decisions WHERE part = '007'")
        assert [*rows] == [(f"2027-02-01T00:00:00.00{n}Z", "line-1") for n in (0, 1)]
        assert [*database.execute("SELECT count(*) FROM models")] == [(1,)]


def test_writers_and_days_are_merged_in_order(tmp_path, writer, monkeypatch):
    monkeypatch.setattr("demur.decisions.search._PAGE", 2)
    with closing(RecordWriter(tmp_path)) as other:
        for n in range(-6, 6):
            (writer, other)[n % 2].write([Decision(part=str(n))], MIDNIGHT + n * SECOND)
    assert parts(tmp_path) == [str(n) for n in range(-6, 6)]
    assert parts(tmp_path, since=MIDNIGHT - SECOND, until=MIDNIGHT + SECOND) == ["-1", "0"]
    assert parts(tmp_path / "2027-02-01") == [*"012345"]


def test_the_latest_answer_for_a_part_is_no_refusal(tmp_path, writer, model):
    other = model._replace(name="line-2")
    writer.write([Decision(other, "a", label="old")], MIDNIGHT - SECOND)
    writer.write([Decision(model, "a", label=label) for label in ("newer", "newest")], MIDNIGHT)
    writer.write([Decision(model, "a", error="overloaded"), Decision(model, "b")], MIDNIGHT)
    record = RecordReader(tmp_path)
    assert record.latest("a").decision.label == "newest"
    assert record.latest("a", ["line-2"]).decision.label == "old"
    assert record.latest("c") is None


def test_killed_writers_lose_nothing_that_they_confirmed(tmp_path):
    writers = {name: start_writer(tmp_path, name) for name in "abc"}
    for process in writers.values():
        process.stdout.readline()
    for _ in range(5):
        assert parts(tmp_path, part="a-0-0") == ["a-0-0"]
    confirmed = set()
    for name, process in writers.items():
        with process:
            process.kill()
            batches = ["0", *process.stdout.read().decode().split("\n")[:-1]]
        confirmed |= {f"{name}-{batch}-{n}" for batch in batches for n in range(3)}
    before, found = contents(tmp_path), parts(tmp_path)
    assert confirmed <= set(found)
    assert len(found) == len(set(found))
    assert len(found) % 3 == 0
    assert contents(tmp_path) == before


def test_a_user_who_cannot_write_reads_live_closed_and_killed_files():
    with TemporaryDirectory() as name, closing(RecordWriter(folder := Path(name))) as live:
        live.write([Decision(part="live")])
        with closing(RecordWriter(folder)) as closed:
            closed.write([Decision(part="closed")])
        with start_writer(folder, "killed") as process:
            process.stdout.readline()
            process.kill()
        for path in [folder, *folder.rglob("*")]:
            path.chmod(0o555)
        found = subprocess.check_output([sys.executable, "-c", NOBODY, folder], text=True).split()
        assert found[:3] == ["live", "closed", "killed-0-0"]


def test_a_full_disk_keeps_all_or_none_and_the_writer_recovers(tmp_path, writer, model):
    writer.write([Decision(model, "before")])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        for decisions in ([Decision(model, "lost")] * 2, [], [Decision(model, "lost")]):
            with pytest.raises(RecordError, match="Cannot write to --record"):
                writer.write(decisions)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(tmp_path.rglob("*.sqlite"))) == 1
    writer.write([Decision(model, "after")])
    assert parts(tmp_path, model="line-1") == ["before", "after"]


def test_a_day_can_be_moved_or_deleted_under_the_writer(tmp_path, model):
    record, archive = tmp_path / "record", tmp_path / "archive"
    archive.mkdir()
    with closing(RecordWriter(record)) as writer:
        writer.write([Decision(model, "moved")], MIDNIGHT)
        os.renames(record / "2027-02-01", archive / "2027-02-01")
        writer.write([Decision(model, "deleted")], MIDNIGHT)
        shutil.rmtree(record)
        writer.write([Decision(model, "kept")], MIDNIGHT)
    assert (parts(archive), parts(record, model=model.id)) == (["moved"], ["kept"])


def test_a_damaged_or_newer_file_is_named_and_never_passed_over(tmp_path, writer):
    writer.write([Decision()])
    writer.close()
    [file] = contents(tmp_path)
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(RecordError, match="Upgrade Demur"):
        parts(tmp_path)
    file.write_bytes(b"x" * 9000)
    reader = RecordReader(tmp_path)
    assert (list(reader.find(Query())), list(reader.unreadable)) == ([], [file])


def test_a_record_of_format_1_keeps_opening():
    """Never regenerate it. Its second day is as a kill left it, with the log."""
    found = [
        (f"{time:%d %H:%M}", verdict, *d[1:2], d.label or d.error)
        for time, verdict, d in RecordReader(FIXTURE).find(Query())
    ]
    assert found == [
        ("31 23:58", "passed", "A-001", "7"),
        ("31 23:58", "deferred", "A-002", "0"),
        ("31 23:59", "refused", "=A-003", "damaged_image"),
        ("01 00:01", "passed", "A-002", "7"),
    ]
    assert RecordReader(FIXTURE).latest("A-002").decision.model.name == "line-1"
