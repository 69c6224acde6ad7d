"""Review that is left running: a full quota, and a label store that fails, moves or is deleted."""

import errno
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sql

from demur.cli import main
from demur.data import label_database
from demur.data.label_database import Database
from demur.data.reviewed import read_verdicts
from demur.data.verdicts import Journal
from demur.service.review.capture import CaptureOptions, check_capture_folder
from tests.conftest import ROOT, SHIPPED
from tests.harness import store_faults as faults
from tests.harness.scraping import Scrape
from tests.harness.server import serve, until

CAPTURE = 2 * 4096  # An image of a digit, and its record.
FIXTURES = ROOT / "tests" / "fixtures"


def stop_causes(client):
    audit, scrape = client.live()["audit"], Scrape(client)
    causes = [
        c for c in ("quota", "disk", "store", "off") if scrape("demur_audit_stopped", cause=c)
    ]
    assert causes == [audit["cause"]] * audit["stopped"]
    assert len(client.ask("warnings").json()["blind"]) == len(causes)
    return causes


def raise_the_alarm(client, seven):
    ids = [client.capture(seven) for _ in range(6)]
    assert [client.say(each, label="1").status_code for each in ids] == [200] * 6
    assert client.live()["max_error"]["violated"]
    return ids


def labels(client):
    return {each["capture_id"]: each["label"] for each in client.ask("labels").json()["items"]}


def test_every_worker_tells_of_a_full_quota(start, seven):
    busy, idle = (start(max_capture_bytes=2 * 3 * CAPTURE) for _ in range(2))
    for _ in range(3):
        busy.capture(seven)
    assert stop_causes(idle) == []
    assert "capture_id" not in busy.post("/predict", content=seven).json()
    assert stop_causes(busy) == stop_causes(idle) == ["quota"]
    assert (stop_causes(start()), stop_causes(start(audit_rate=0))) == ([], ["off"])


def test_a_full_disk_stops_the_audit_and_no_start(start, seven, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    client = start()
    with monkeypatch.context() as disk:
        disk.setattr(Path, "mkdir", full)
        check_capture_folder(CaptureOptions(capture=tmp_path / "new"))
    with monkeypatch.context() as disk:
        disk.setattr(Path, "write_bytes", full)
        assert "capture_id" not in client.post("/predict", content=seven).raise_for_status().json()
        assert stop_causes(client) == stop_causes(start()) == ["disk"]
    client.capture(seven)
    assert stop_causes(client) == []


def test_old_unlabelled_images_make_room_and_still_count(start, seven, tmp_path, database):
    quota = {"max_capture_bytes": 2 * 10 * CAPTURE, "evict_unlabelled": True}
    client = start(review_database=database, **quota)
    labelled, held = client.capture(seven), client.capture(seven)
    client.say(labelled, label="7")
    client.next("audit")
    later = [client.capture(seven) for _ in range(25)]
    kept = {path.name.partition(".")[0] for path in tmp_path.glob("captured/audit/*")}
    assert (len(kept), kept - set(later)) == (9, {labelled, held})
    assert max(each[:16] for each in set(later) - kept) <= min(
        each[:16] for each in kept & {*later}
    )
    assert (client.live()["audit"]["captured"], stop_causes(client)) == (27, [])


def test_a_quota_that_labelled_images_fill_stops_the_audit_and_spares_the_newest(
    start, seven, monkeypatch
):
    monkeypatch.setattr("demur.service.review.folder.RECOUNT_AFTER", 0)
    client = start(max_capture_bytes=2 * 30 * CAPTURE, evict_unlabelled=True)
    for _ in range(28):
        client.say(client.capture(seven), label="7")
    newest = [client.capture(seven) for _ in range(2)]
    assert "capture_id" not in client.post("/predict", content=seven).json()
    assert stop_causes(client) == ["quota"]
    assert [client.say(each, label="7").status_code for each in newest] == [200, 200]


def test_a_capture_folder_that_has_gone_stops_the_audit(start, seven, tmp_path):
    client = start()
    (tmp_path / "captured/audit").rmdir()
    (tmp_path / "captured/audit").symlink_to(tmp_path / "unmounted" / "audit")
    assert "capture_id" not in client.post("/predict", content=seven).json()
    assert stop_causes(client) == ["disk"]


def test_a_damaged_journal_gets_its_verdicts_back_from_the_store(start, seven, tmp_path):
    ids, file = raise_the_alarm(start(), seven), tmp_path / "captured" / "labels.jsonl"
    content = file.read_bytes()
    file.write_bytes(content[:1000] + bytes(3000) + content[4000:])
    assert start().live()["max_error"]["wrong"] == len(read_verdicts(file.parent)) == len(ids)


def test_writers_that_share_no_store_overwrite_no_verdict(tmp_path):
    [(entry, _), *_] = Journal(FIXTURES / "labels-2").read()
    Journal(tmp_path).create([])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: Journal(tmp_path).append([entry]), range(200)))
    assert len(list(Journal(tmp_path).read())) == 200


def test_a_released_folder_whose_labels_are_in_postgresql_is_not_taken_for_unlabelled(
    start, tmp_path, caplog
):
    (shutil.copytree(FIXTURES / "capture-1", tmp_path / "captured") / ".labels.lock").touch()
    assert stop_causes(start(evict_unlabelled=True)) == ["store"]
    assert "give --review-database" in caplog.text


def test_an_audit_that_nobody_labels_says_for_how_long(start, predictor, seven, tmp_path):
    capture_id = start(review_key=None).capture(seven)
    until(lambda: any(tmp_path.glob("captured/audit/*.png")))  # With no review, no answer waits.
    for path in tmp_path.glob("captured/audit/*"):
        path.rename(path.with_name(path.name.replace(capture_id[:8], "20200101")))
    client = start().catch_up()
    assert Scrape(client)("demur_audit_waiting_seconds") > 365 * 86400
    assert "No audit image has been labelled for" in client.ask("warnings").json()["blind"][0]
    client.say(client.capture(seven), label="7")
    assert 0 < Scrape(client.catch_up())("demur_audit_waiting_seconds") < 3600


@pytest.mark.parametrize("lost", ["store", "journal"])
def test_the_store_and_the_journal_restore_each_other(start, seven, tmp_path, database, lost):
    client, folder = start(review_database=database), tmp_path / "captured"
    ids = raise_the_alarm(client, seven)
    client.say(ids[0], label="2")
    next(folder.glob(f"audit/{ids[1]}*.png")).unlink()
    if lost == "store":
        faults.deleted(folder, database).__enter__()
    else:
        (folder / "labels.jsonl").unlink()
    until(lambda: client.catch_up().say(ids[0], label="2").is_success)
    expected = dict.fromkeys(ids, "1") | {ids[0]: "2"}
    assert labels(client) == {each.id: each.label for each in read_verdicts(folder)} == expected
    assert [each["label"] for each in client.say(ids[0], label="2").json()["history"]] == ["1", "2"]
    live = start(review_database=database).live()
    assert (live["audit"]["captured"], live["max_error"]["wrong"]) == (6, 6)


def test_two_folders_on_one_database_keep_their_own_labels(start, seven, tmp_path, database):
    def serving(name):
        return start(capture=tmp_path / name, review_database=database)

    first, second = map(serving, "ab")
    alarming, waiting = raise_the_alarm(first, seven), first.capture(seven)
    own = second.capture(seven)
    assert second.say(own, label="7").status_code == 200
    assert (second.next("audit")["item"], labels(second)) == (None, {own: "7"})
    (tmp_path / "b" / "labels.jsonl").unlink()
    assert [serving(name).live()["max_error"]["labelled"] for name in "abc"] == [6, 1, 0]
    assert [each.id for each in read_verdicts(tmp_path / "a")] == sorted(alarming)
    (shutil.copytree(FIXTURES / "capture-1", tmp_path / "released") / ".labels.lock").touch()
    assert not database or labels(serving("released")) == {}
    assert serving("a").next("audit")["item"]["capture_id"] == waiting


def test_a_line_that_a_kill_cut_short_costs_no_other(start, seven, tmp_path):
    client = start()
    first, second = client.capture(seven), client.capture(seven)
    client.say(first, label="7")
    with (tmp_path / "captured" / "labels.jsonl").open("ab") as journal:
        journal.write(b'{"id": "2027')
    client.say(second, label="1")
    assert {each.id: each.label for each in read_verdicts(tmp_path / "captured")} == labels(client)
    assert len(labels(client)) == 2


@pytest.mark.parametrize("fixture", ["labels-1", "labels-2"])
def test_released_labels_are_read_without_a_trace_and_open_in_any_store(
    start, tmp_path, database, fixture
):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "captured")
    with closing(
        sqlite3.connect(f"{(folder / 'labels.sqlite').as_uri()}?immutable=1", uri=True)
    ) as file:
        stored = dict(file.execute("SELECT id, label FROM demur_captures WHERE state != 'waiting'"))
        history = file.execute("SELECT count(*) FROM demur_history").fetchone()
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert {each.id: each.label for each in read_verdicts(folder)} == stored != {}
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before

    assert labels(start(review_database=database)) == stored
    assert {each.id: each.label for each in read_verdicts(folder)} == stored
    assert not [*folder.glob("*-wal"), *folder.glob("*-shm")]
    with closing(Database(folder, database)) as opened:
        assert opened.rows(sql.text("SELECT count(*) FROM demur_history")) == [history]


@pytest.mark.slow
def test_labels_move_with_the_store_and_the_folder_says_where_it_is(
    start, seven, tmp_path, postgres
):
    def session(label, url):
        client = start(review_database=url)
        client.say(capture_id := client.capture(seven), label=label)
        given[capture_id] = label
        assert labels(client) == given
        client.app.state.models.close()

    given, url, folder = {}, postgres.new_database(), tmp_path / "captured"
    session("1", None)
    session("2", url)
    assert {each.id: each.label for each in read_verdicts(folder)} == given
    with pytest.raises(SystemExit, match=r"are in PostgreSQL, database 'labels\d+'"):
        main(
            [
                "export-queue",
                str(folder),
                "--model",
                str(SHIPPED),
                "--queue",
                "audit",
                "--out",
                str(tmp_path / "out"),
            ]
        )
    session("3", None)
    session("4", url)


@pytest.mark.parametrize(
    "fault",
    [
        "sqlite locked",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("locked", "paused", "stopped")),
    ],
)
def test_a_store_that_fails_holds_up_nothing_and_clears_no_alarm(
    start, seven, tmp_path, request, monkeypatch, caplog, fault
):
    monkeypatch.setattr(label_database, "TIMEOUT", 1)
    server = None if fault == "sqlite locked" else request.getfixturevalue("postgres")
    url = server and server.new_database().replace("demur@", "demur:s3cret@")
    client = start(review_database=url)
    raise_the_alarm(client, seven)
    failure = {"paused": lambda: server.paused(), "stopped": lambda: faults.stopped(server)}
    with failure.get(fault, lambda: faults.locked(tmp_path / "captured", url))():
        capture_id = client.post("/predict", content=seven).json()["capture_id"]
        assert client.say(capture_id, label="7").status_code == 503
        restarted = start(review_database=url)
        assert restarted.get("/model").json()["live"]["max_error"]["violated"]
        for each in (client, restarted):
            until(lambda each=each: Scrape(each)("demur_audit_stopped", cause="store"))
            assert Scrape(each)("demur_promise_violated", promise="max_error") == 1
    until(lambda: stop_causes(client) == [])
    assert client.next("audit")["item"]["capture_id"] == capture_id
    assert "The label store fails" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.slow
def test_under_load_kills_and_a_failing_store_lose_no_label(seven, tmp_path, database, request):
    failures = [partial(fault, tmp_path, database) for fault in (faults.locked, faults.deleted)]
    if database:
        postgres = request.getfixturevalue("postgres")
        failures += [postgres.paused, partial(faults.stopped, postgres)]
    flags = ["--capture", str(tmp_path), "--workers", "2", *faults.FLAGS]
    with serve(SHIPPED, *flags, *(["--review-database", database] if database else [])) as server:
        with (trial := faults.Trial(server, seven)).running(clients=2, pause=0.03):
            for failure in failures:
                with failure():
                    trial.kill_a_worker()
                trial.wait_for_labels(5)
        for process in server.processes():
            process.kill()
    assert trial.predictions.pop("cut off", 0) <= 4 * len(failures)
    assert (set(trial.predictions), set(trial.scrapes)) == ({200}, {True})
    assert trial.lost(tmp_path, database) == set()
