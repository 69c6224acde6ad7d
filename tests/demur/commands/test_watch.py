import hashlib
import json
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from demur.commands.watch import WatchedFolder, source_of
from demur.decisions.search import Query, RecordReader
from tests.demur.commands.test_predict import COMMAND, HOUSE, put


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


@pytest.fixture
def after(monkeypatch):
    """Tells a watched folder of changes, lets time pass, and answers the files that are ready."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("demur.commands.watch.time", clock)
    folder = WatchedFolder(Path("in"), [Path("in/review")], 1, pytest.fail)

    def after(seconds, *changed):
        folder.notice([*map(Path, changed)])
        clock.now += seconds
        for path, stamp, _ in (ready := folder.ready()):
            folder.mark_answered(path, stamp, hashlib.sha256(path.read_bytes()).hexdigest())
        return [each.path.name for each in ready]

    after.folder = folder
    return after


def test_a_file_is_ready_once_after_its_last_change(after):
    put({"in/a": b"1"})
    assert after(0.9, "a") == []
    put({"in/a": b"12"})
    assert [after(0.9), after(0.9), after(0.2), after(9, "a")] == [[], [], ["a"], []]
    put({"in/a": b"123"})
    assert after(1, "a") == ["a"]


def test_only_images_count_also_in_a_folder_that_is_moved_in(after):
    names = ["a.png.TMP", ".b.png", "c.json", ".git/d.png", "review/e.png"]
    put({f"in/{name}": b"x" for name in [*names, "lot/f.png", "lot/g.part"]})
    os.mkfifo("in/pipe")
    assert after(1, *names, "pipe", "review", "lot") == ["f.png"]


def test_a_renamed_file_is_not_new_but_a_second_link_and_a_later_copy_are(after):
    put({"in/a": b"1"})
    assert after(1, "a") == ["a"]
    Path("in/a").rename("in/b")
    assert after(1, "a", "b") == []
    Path("in/c").hardlink_to("in/b")
    assert after(1, "c") == ["c"]
    Path("in/c").rename("away")
    assert after(1, "c") == []
    Path("away").rename("in/d")
    assert after(1, "d") == ["d"]


def test_a_share_that_was_away_is_not_answered_again(after):
    put({"in/a": b"1"})
    assert after(1, "a") == ["a"]
    Path("in/a").rename("away")
    after.folder.scan()
    shutil.copy2("away", "in/a")
    assert after(1, "a") == []


def test_a_share_that_is_mounted_after_the_start_is_not_answered_again(after):
    after.folder.resume([(source_of(Path("in/a")), "1:1:0", hashlib.sha256(b"1").hexdigest())])
    put({"in/a": b"1", "in/b": b"1"})
    os.utime("in/a", ns=(0, 0))
    assert after(1, "a", "b") == ["b"]


def test_a_folder_that_is_always_empty_at_a_scan_remembers_only_its_latest_files(
    after, monkeypatch
):
    monkeypatch.setattr("demur.commands.watch.MAX_AWAY", 2)
    for name in "abcd":
        put({f"in/{name}": b"1"})
        assert after(1, name) == [name]
        Path("in", name).unlink()
        after.folder.scan()
    assert [Path(source).name for source in after.folder._stamps] == ["c", "d"]


def test_the_next_image_of_a_camera_with_no_clock_is_new(after):
    for content in (b"1", b"2"):
        put({"in/last": content})
        os.utime("in/last", ns=(0, 0))
        assert after(1, "last") == ["last"]
        Path("in/last").unlink()
        assert after(1, "last") == []


@pytest.mark.slow
def test_a_folder_that_is_replaced_is_watched_at_once(seven, monkeypatch):
    monkeypatch.setattr("demur.commands.watch.RESCAN", 10**6)
    put({"in/first": seven})
    with closing(WatchedFolder(Path("in"), [], 0.05, pytest.fail).batches(9, False)) as batches:
        assert [each.path.name for each in next(batches)] == ["first"]
        Path("in").rename("old")
        put({"in/second": seven})
        assert [each.path.name for each in next(batches)] == ["second"]


@contextmanager
def watching(*flags):
    command = [*COMMAND, "--watch", "in", "--record", "in/record", "--settle", "0.2", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process, map(json.loads, process.stdout)
        finally:
            process.kill()


def recorded():
    return [entry.decision for entry in RecordReader(Path("in/record")).find(Query())]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--poll"]])
def test_a_slow_writer_and_a_rename_get_one_answer_and_a_bad_file_one_error(seven, flags):
    put({"in/first.png": seven})
    with watching(*flags) as (process, answers):
        assert next(answers)["time"].endswith("Z")
        put({"in/slow.png": seven[:60], "in/tail.png": seven[:-4], "in/bad.png": b"text"})
        put({"in/house.tmp": HOUSE, "in/second.png": seven})
        assert next(answers)["path"] == "in/second.png"  # So the older ones have been tried.
        put({"in/slow.png": seven, "in/tail.png": seven})
        Path("in/house.tmp").rename("in/house.png")
        Path("in/first.png").rename("in/done.png")
        assert len({next(answers)["path"] for _ in range(4)}) == 4
        process.terminate()
        assert (list(answers), process.wait()) == ([], 0)
    sevens = {f"{name}.png": seven for name in ("first", "second", "slow", "tail")}
    files = sevens | {"house.png": HOUSE, "bad.png": b"text"}
    assert sorted((d.part, d.sha256) for d in recorded()) == sorted(
        (name, hashlib.sha256(content).hexdigest()) for name, content in files.items()
    )
    assert [d.part for d in recorded() if d.error] == ["bad.png"]


@pytest.mark.slow
def test_a_burst_with_a_stop_and_a_kill_is_answered_exactly_once(seven):
    files = {f"{n}.png": HOUSE if n % 50 == 1 else seven for n in range(5000)}
    put({"in/0.png": seven})
    with watching() as (process, answers):
        printed = [next(answers)]
        put({f"in/{name}": content for name, content in files.items() if name != "0.png"})
        printed.append(next(answers))
        process.terminate()
        printed += answers
    assert [Path(answer["path"]).name for answer in printed] == [d.part for d in recorded()]
    with watching() as (_, answers):
        next(answers)
    left = len(files) - len(recorded())
    assert left > 0
    with watching() as (process, answers):
        for _ in range(left):
            next(answers)
        process.terminate()
        assert not list(answers)
    assert sorted((d.part, d.ood) for d in recorded()) == sorted(
        (name, content is HOUSE) for name, content in files.items()
    )
