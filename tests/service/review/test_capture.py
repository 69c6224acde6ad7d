import io
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from random import Random

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from demur.cli import main
from demur.data.captures import capture_origin
from demur.errors import DemurError
from demur.images.decoding import pixels_of
from demur.images.files import walk
from demur.inference.answers import Answer
from demur.promises.evidence import Origin
from demur.service.review import capture
from demur.service.review.capture import CaptureOptions, CaptureSampler, check_capture_folder
from demur.service.review.folder import CaptureFolder
from demur.service.settings import Settings
from tests.conftest import ROOT, SHIPPED
from tests.harness.apps import create_app
from tests.harness.files import saved
from tests.harness.scraping import Scrape
from tests.harness.server import png, serve, until

BLANK = png(np.zeros((28, 28), np.uint8))


def client_for(predictor, **settings):
    return TestClient(create_app(predictor, Settings(**settings)))


def test_a_deferred_image_is_kept_as_sent_with_its_answer(predictor, seven, tmp_path):
    with client_for(predictor, capture=tmp_path, audit_rate=0) as client:
        client.post("/predict", content=seven)
        response = client.post("/predict?top_k=5&source=../door%0A1", content=BLANK)
    [image] = tmp_path.glob("*/*.png")
    record = json.loads(image.with_suffix(".json").read_text())
    assert (image.parent.name, image.read_bytes()) == ("deferred", BLANK)
    assert record.pop("time").endswith("+00:00")
    answer = response.json()
    assert answer.pop("capture_id") == image.name.partition(".")[0]
    assert record == {
        "kept_for": "deferred",
        "request_id": response.headers["x-request-id"],
        "source": "../door\\n1",
        "bundle": predictor.bundle_id,
        "answer": answer,
    }


def test_the_audit_draws_deferred_and_accepted_images_alike(predictor, tmp_path):
    rule = predictor.manifest.decode
    sampler = CaptureSampler(
        CaptureOptions(capture=tmp_path, audit_rate=0.25), lambda *_: None, Random(0)
    )
    for number in range(800):
        sampler.offer(BLANK, rule, number % 4 == 0, lambda n=number: {"hard": n % 4 == 0})
    sampler.flush()
    hard = [json.loads(path.read_text())["hard"] for path in tmp_path.glob("audit/*.json")]
    assert len(hard) == pytest.approx(200, abs=40)
    assert np.mean(hard) == pytest.approx(0.25, abs=0.1)
    assert len(list(tmp_path.glob("deferred/*.png"))) == 200


def test_a_full_disk_fails_no_prediction(predictor, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with client_for(predictor, capture=tmp_path, audit_rate=0) as client:
        assert [client.post("/predict", content=BLANK).status_code for _ in range(3)] == [200] * 3
    assert Scrape(client)("demur_captures_total", purpose="deferred", outcome="error") == 3
    assert caplog.text.count("No space left") == 1


def test_a_stalled_disk_holds_up_no_answer_and_bounds_what_waits(predictor, tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(CaptureFolder, "put", lambda *_: release.wait(60))
    monkeypatch.setattr(capture, "MAX_BACKLOG", 30_000)
    with client_for(predictor, capture=tmp_path, audit_rate=0) as client:
        assert [client.post("/predict", content=BLANK).status_code for _ in range(5)] == [200] * 5
        assert Scrape(client)("demur_captures_total") == 3
        release.set()
    assert Scrape(client)("demur_captures_total", outcome="kept") == 2


def test_a_folder_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DemurError, match="Cannot write to --capture"):
        check_capture_folder(CaptureOptions(capture=tmp_path / "file"))


@pytest.mark.slow
def test_the_loop_serve_capture_sort_calibrate_serve(digits, tmp_path, capsys):
    noise = np.random.default_rng(0).normal(0, 40, (1600, 28, 28))
    files = [png(x) for x in (digits[0][:1600] + noise).clip(0, 255).astype(np.uint8)]
    truth = dict(zip(files, map(str, digits[1]), strict=False))
    captured, by_class, new = (tmp_path / name for name in ("captured", "sorted", "new"))

    with serve(
        SHIPPED, "--capture", str(captured), "--audit-rate", "0.8", "--workers", "2"
    ) as server:
        before = server.answers(files[:1000])
    assert np.mean([answer["ood"] for answer in before]) > 0.2
    assert len(list(captured.glob("deferred/*.png"))) == sum(answer["defer"] for answer in before)

    with pytest.raises(SystemExit, match=r"No capture in .* has a label"):
        main(["calibrate", str(SHIPPED), "--data", str(captured), "--out", str(new)])
    for image in list(captured.glob("audit/*.png")):
        (folder := by_class / truth[image.read_bytes()]).mkdir(parents=True, exist_ok=True)
        image.rename(folder / image.name)
    # The draw is not seeded, and a few draws in a hundred would seem to hold a change.
    flags = ["--out", str(new), "--max-error", "0.05", "--certify-on", "all"]
    main(["calibrate", str(SHIPPED), "--data", str(by_class), *flags])
    assert "Old measured" in capsys.readouterr().out

    with serve(new) as server:
        after = server.answers(files[1000:])
    accepted = [(a, file) for a, file in zip(after, files[1000:], strict=True) if not a["defer"]]
    assert np.mean([answer["ood"] for answer in after]) < 0.04  # The audit's draw is not seeded.
    assert len(accepted) > 500
    assert np.mean([answer["label"] != truth[file] for answer, file in accepted]) <= 0.05


BLOCK = 4096
WRITER = """
import os, pathlib, sys
from demur.service.review.folder import CaptureFolder
folder = CaptureFolder(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
for number in range(int(sys.argv[3])):
    folder.put({f"{os.getpid()}-{number}.json": b"{}", f"{os.getpid()}-{number}.png": bytes(8192)})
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


def test_a_kill_leaves_whole_images_with_their_records_and_a_usable_folder(tmp_path):
    with writer(tmp_path / "audit", 2**30, 50_000) as worker:
        for _ in range(50):
            worker.stdout.readline()
        worker.kill()
    images = list((tmp_path / "audit").glob("*.png"))
    assert len(images) >= 50
    assert all(p.stat().st_size == 8192 and p.with_suffix(".json").exists() for p in images)
    assert CaptureFolder(tmp_path / "audit", 2**30).put({"next.png": b"x"})
    assert not list((tmp_path / "audit").glob(".*"))


def test_a_full_folder_deletes_nothing_and_notices_being_emptied(tmp_path, monkeypatch):
    monkeypatch.setattr("demur.service.review.folder.RECOUNT_AFTER", 0)
    folder = CaptureFolder(tmp_path / "audit", 2 * BLOCK)
    assert [folder.put({name: b"x"}) for name in "abc"] == [True, True, False]
    # The refusal began a count, which could otherwise end after a later one.
    until(lambda: all(thread.name != "demur-recount" for thread in threading.enumerate()))
    shutil.move(tmp_path / "audit", tmp_path / "sorted")
    until(lambda: folder.obstacle() is None)
    assert folder.put({"d": b"x"})
    assert {path.name for path in (tmp_path / "sorted").iterdir()} == {"a", "b"}


def test_no_image_waits_while_a_full_folder_is_counted(tmp_path, monkeypatch):
    folder, release = CaptureFolder(tmp_path / "audit", BLOCK), threading.Event()
    folder.put({"a": b"x"})
    monkeypatch.setattr(folder, "_count", lambda: release.wait(60) and BLOCK)
    assert [folder.put({name: b"x"}) for name in "bc"] == [False, False]
    assert (folder.obstacle(), release.is_set()) == ("quota", False)
    release.set()


def test_a_padded_image_keeps_its_picture_and_loses_its_padding(predictor, seven, tmp_path):
    with client_for(predictor, capture=tmp_path, audit_rate=1) as client:
        client.post("/predict", content=saved(Image.open(io.BytesIO(seven)), "BMP") + bytes(2**21))
    [image], rule = tmp_path.glob("audit/*.png"), predictor.manifest.decode
    assert image.stat().st_size < BLOCK
    assert np.array_equal(pixels_of(image, rule), pixels_of(seven, rule))


def test_a_padded_image_that_claims_many_pixels_cannot_take_the_quota(predictor, tmp_path):
    with client_for(predictor, capture=tmp_path, audit_rate=1, max_capture_bytes=2**23) as client:
        client.post("/predict", content=png(np.zeros((1500, 1500), np.uint8)) + bytes(2**21))
    assert next(tmp_path.glob("audit/*.png")).read_bytes() == png(np.zeros((1500, 1500), np.uint8))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_large_frame_of_16_bits_is_kept_as_it_was_sent(predictor, tmp_path, kind):
    values = np.random.default_rng(0).integers(0, 4096, (1000, 1000), np.uint16)
    Image.fromarray(values).save(file := io.BytesIO(), kind)
    with client_for(predictor, capture=tmp_path, audit_rate=1, max_capture_bytes=2**23) as client:
        client.post("/predict", content=file.getvalue())
    assert next(tmp_path.glob(f"audit/*.{kind.lower()}")).read_bytes() == file.getvalue()


def test_a_failed_write_leaves_no_record_without_its_image(tmp_path):
    with pytest.raises(OSError, match="No such file"):
        CaptureFolder(tmp_path / "audit", 2**20).put({"a.json": b"{}", "missing/a.png": b"x"})
    assert not list((tmp_path / "audit").iterdir())


def test_a_released_capture_folder_is_added_to_and_read(predictor, seven, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "capture-1", tmp_path / "captured")
    before = {path: path.read_bytes() for path in folder.glob("*/*")}
    with client_for(predictor, capture=folder, audit_rate=1) as client:
        client.post("/predict", content=seven)
    assert {path: path.read_bytes() for path in before} == before
    images = [path for path, _ in walk([folder])]
    assert [capture_origin(path) == Origin.DEFERRED for path in images] == [
        False,
        False,
        False,
        True,
    ]
    records = [json.loads(path.with_suffix(".json").read_text()) for path in images]
    assert all(Answer.model_validate(record["answer"]) for record in records)
