import json
import threading
from pathlib import Path
from random import Random

import numpy as np
import pytest
from fastapi.testclient import TestClient

from benchmarks.serving import png, serve
from demur.cli import main
from service.api.app import create_app
from service.capture import keeper
from service.capture.keeper import Keeper, check_capture_folder
from service.capture.options import CaptureOptions
from service.capture.shelf import Shelf
from service.core.errors import DemurError
from service.settings import Settings
from tests.conftest import SHIPPED
from tests.scraping import Scrape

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
    assert record == {
        "kept_for": "deferred",
        "request_id": response.headers["x-request-id"],
        "source": "../door\n1",
        "answer": response.json(),
    }


def test_the_audit_draws_deferred_and_accepted_images_alike(tmp_path):
    drawing = Keeper(CaptureOptions(capture=tmp_path, audit_rate=0.25), lambda *_: None, Random(0))
    for number in range(800):
        drawing.offer(BLANK, number % 4 == 0, lambda n=number: {"hard": n % 4 == 0})
    drawing.close()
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
    monkeypatch.setattr(Shelf, "put", lambda *_: release.wait(60))
    monkeypatch.setattr(keeper, "MAX_BACKLOG", 30_000)
    with client_for(predictor, capture=tmp_path, audit_rate=0) as client:
        assert [client.post("/predict", content=BLANK).status_code for _ in range(5)] == [200] * 5
        assert Scrape(client)("demur_captures_total") == 3
        release.set()
    assert Scrape(client)("demur_captures_total", outcome="kept") == 2


def test_a_folder_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DemurError, match="Cannot write to --capture"):
        check_capture_folder(CaptureOptions(capture=tmp_path / "file"))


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

    with pytest.raises(SystemExit, match="because they were deferred"):
        main(["calibrate", str(SHIPPED), "--data", str(captured), "--out", str(new)])
    for image in list(captured.glob("audit/*.png")):
        (folder := by_class / truth[image.read_bytes()]).mkdir(parents=True, exist_ok=True)
        image.rename(folder / image.name)
    main(
        [
            "calibrate",
            str(SHIPPED),
            "--data",
            str(by_class),
            "--out",
            str(new),
            "--max-error",
            "0.05",
        ]
    )
    assert "Old measured" in capsys.readouterr().out

    with serve(new) as server:
        after = server.answers(files[1000:])
    accepted = [(a, file) for a, file in zip(after, files[1000:], strict=True) if not a["defer"]]
    assert np.mean([answer["ood"] for answer in after]) < 0.04  # The audit's draw is not seeded.
    assert len(accepted) > 500
    assert np.mean([answer["label"] != truth[file] for answer, file in accepted]) <= 0.05
