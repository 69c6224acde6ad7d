import shutil
import subprocess
import sys

import pytest

from service.capture import shelf as shelves
from service.capture.shelf import Shelf

BLOCK = 4096
WRITER = """
import os, pathlib, sys
from service.capture.shelf import Shelf
shelf = Shelf(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
for number in range(int(sys.argv[3])):
    shelf.put({f"{os.getpid()}-{number}.json": b"{}", f"{os.getpid()}-{number}.png": bytes(8192)})
    print(flush=True)
"""


def writer(folder, quota, count):
    command = [sys.executable, "-c", WRITER, folder, str(quota), str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_workers_share_one_quota_exactly(tmp_path):
    workers = [writer(tmp_path / "audit", 3 * BLOCK * 100, 80) for _ in range(3)]
    for worker in workers:
        worker.communicate()
    assert len(list((tmp_path / "audit").glob("*.png"))) == 100


def test_a_kill_leaves_whole_images_with_their_records_and_a_usable_shelf(tmp_path):
    with writer(tmp_path / "audit", 2**30, 50_000) as worker:
        for _ in range(50):
            worker.stdout.readline()
        worker.kill()
    images = list((tmp_path / "audit").glob("*.png"))
    assert len(images) >= 50
    assert all(p.stat().st_size == 8192 and p.with_suffix(".json").exists() for p in images)
    assert Shelf(tmp_path / "audit", 2**30).put({"next.png": b"x"})
    assert not list((tmp_path / "audit").glob(".*"))


def test_a_full_shelf_deletes_nothing_and_notices_being_emptied(tmp_path, monkeypatch):
    shelf = Shelf(tmp_path / "audit", 2 * BLOCK)
    assert [shelf.put({name: b"x"}) for name in "abc"] == [True, True, False]
    shutil.move(tmp_path / "audit", tmp_path / "sorted")
    monkeypatch.setattr(shelves, "RECOUNT_AFTER", 0)
    assert shelf.put({"d": b"x"})
    assert {path.name for path in (tmp_path / "sorted").iterdir()} == {"a", "b"}


def test_a_failed_write_leaves_no_record_without_its_image(tmp_path):
    with pytest.raises(OSError, match="No such file"):
        Shelf(tmp_path / "audit", 2**20).put({"a.json": b"{}", "missing/a.png": b"x"})
    assert not list((tmp_path / "audit").iterdir())
