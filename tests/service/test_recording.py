"""`--record`, `?part=` and `?deadline_ms=` in the service."""

import base64
import hashlib
import json
import resource
import shutil
import threading

import pytest
from fastapi.testclient import TestClient

from demur.cli import main
from demur.data.reviewed import read_verdicts
from demur.data.served import served_bundles
from demur.decisions.record import RecordWriter
from demur.decisions.search import Query, RecordReader
from demur.inference.predictor import Predictor
from demur.service.settings import Settings
from tests.conftest import SHIPPED
from tests.harness.apps import create_app, sole_model
from tests.harness.chaos.models import edited
from tests.harness.live import live
from tests.harness.recording import RecordTrial
from tests.harness.server import serve, until

KEY = {"authorization": "Bearer reviewer"}
PART = "=A1/ü 7\n"


def decisions(record):
    return [entry.decision for entry in RecordReader(record).find(Query())]


def test_every_answer_and_refusal_of_a_client_with_the_key_is_recorded(predictor, seven, tmp_path):
    app, digest = create_app(predictor, Settings(record=tmp_path, api_key="k")), hashlib.sha256
    tensor = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [1],
        "data": [base64.b64encode(seven).decode()],
    }
    with TestClient(app, headers={"authorization": "Bearer k"}) as client:
        first = client.post("/predict", params={"part": PART, "source": "door"}, content=seven)
        client.post("/predict/batch?part=b&part=c", files=[("a", seven), ("a", b"junk")])
        client.post("/v2/models/demur/infer?part=d", json={"inputs": [tensor]})
        client.post("/predict?part=e", content=b"junk")
        uneven = client.post("/predict/batch?part=f", files=[("a", seven)] * 2)
        client.post("/predict?part=g&deadline_ms=0.001", content=seven)
        client.post("/predict?part=stranger", content=seven, headers={"authorization": ""})
        client.post("/page/inspect", content=seven)
    kept, good, junk = decisions(tmp_path), digest(seven).hexdigest(), digest(b"junk").hexdigest()
    assert [(each.part, each.label or each.error) for each in kept] == [
        (PART, "7"),
        ("b", "7"),
        ("c", "unsupported_image"),
        ("d", "7"),
        ("e", "unsupported_image"),
        ("f", "malformed_request"),
        ("g", "deadline_exceeded"),
    ]
    assert [each.sha256 for each in kept[:5]] == [good, good, junk, good, junk]
    assert "There are 1 for 2" in uneven.json()["detail"]
    assert (kept[0].request_id, kept[0].source) == (first.headers["x-request-id"], "door")
    assert (kept[0].model.id, kept[0].confidence) == (predictor.id, first.json()["confidence"])


def test_a_record_that_cannot_be_written_fails_requests_and_readiness(predictor, seven, tmp_path):
    def statuses():
        probes = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
        return [client.get(path).status_code for path in probes]

    with TestClient(create_app(predictor, Settings(record=tmp_path / "record"))) as client:
        shutil.rmtree(tmp_path / "record")
        (tmp_path / "record").touch()
        assert client.post("/predict", content=seven).status_code == 503
        assert statuses() == [200, 503, 200, 503]
        (tmp_path / "record").unlink()
        assert statuses() == [200] * 4
        assert client.post("/predict", content=seven).status_code == 200
    assert len(decisions(tmp_path / "record")) == 1


def test_feedback_by_part_is_kept_and_only_an_audit_draw_counts(
    predictor, seven, tmp_path, database, capsys
):
    record, captured = tmp_path / "record", tmp_path / "captured"
    shared = {
        "record": record,
        "capture": captured,
        "review_key": "reviewer",
        "review_database": database,
    }
    for part, rate in (("drawn", 1), (PART, 0)):
        with TestClient(create_app(predictor, Settings(audit_rate=rate, **shared))) as client:
            client.post("/predict", params={"part": part}, content=seven)
            receipts = [
                client.post("/feedback", json={"part": part, "label": label}, headers=KEY).json()
                for label in "21"
            ]
            assert [(r["captured"], len(r["history"])) for r in receipts] == [
                (bool(rate), 1),
                (bool(rate), 2),
            ]
            assert (
                client.post("/feedback", json={"part": "x", "skip": True}, headers=KEY).status_code
                == 404
            )
            assert sole_model(client.app).review.tested()[2].max_error.labelled == 1
            assert len(client.post("/review/labels", headers=KEY).json()["items"]) == 1
    assert [each.label for each in read_verdicts(captured)] == ["1", "1"]
    main(["decisions", str(record), "--captures", str(captured), "--format", "jsonl"])
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(row["part"], row["truth"]) for row in rows] == [("drawn", "1"), (PART, "1")]


def test_feedback_by_part_labels_this_models_answer_under_any_of_its_names(bundle, seven, tmp_path):
    def service(name, **settings):
        predictor = Predictor(edited(bundle, name=name), device="cpu")
        return TestClient(create_app(predictor, Settings(record=tmp_path / "record", **settings)))

    review = {"capture": tmp_path / "captured", "review_key": "reviewer", "audit_rate": 1}
    with service("first", **review) as client:
        own = client.post("/predict?part=x&deadline_ms=60000", content=seven).json()["capture_id"]
        until(lambda: served_bundles(tmp_path / "captured"))
    service("another product").post("/predict?part=x", content=seven)
    with service("second", **review) as client:
        receipt = client.post("/feedback", json={"part": "x", "label": "7"}, headers=KEY).json()
    assert receipt["capture_id"] == own


@pytest.mark.parametrize("query", ["part=R9%FF", "part=a&part=b", "part=", f"part={'x' * 257}"])
def test_an_id_that_could_be_taken_for_another_is_refused(predictor, seven, query):
    reply = TestClient(create_app(predictor, Settings())).post(f"/predict?{query}", content=seven)
    assert (reply.status_code in (400, 422), "part" in reply.json()["detail"]) == (True, True)


def test_an_answer_that_a_stalled_disk_kept_from_its_client_is_recorded_as_refused(
    predictor, seven, tmp_path, monkeypatch
):
    gate, write = threading.Event(), RecordWriter.write
    with TestClient(create_app(predictor, Settings(record=tmp_path))) as client:
        monkeypatch.setattr("demur.service.runtime.recorder.WRITE_TIMEOUT", 0.05)
        monkeypatch.setattr(RecordWriter, "write", lambda *given: gate.wait(60) and write(*given))
        assert client.post("/predict?part=x", content=seven).status_code == 503
        gate.set()
        until(lambda: any(each.error for each in decisions(tmp_path)))
    assert (decisions(tmp_path)[-1].part, decisions(tmp_path)[-1].error) == (
        "x",
        "service_unavailable",
    )


@pytest.mark.anyio
async def test_a_deadline_is_refused_at_once_or_at_the_latest_when_it_passes(predictor, seven):
    async with live(predictor, max_wait=250, deadline=1000) as service:
        service.pace(100)
        running = await service.occupy_model(seven)
        refusal = await service.ask("/predict?deadline_ms=150000", seven)
        assert (refusal.status, refusal.json()["code"]) == (503, "deadline_exceeded")
        in_time = await service.post("/predict?deadline_ms=240000", seven)
        stalled = await service.post("/predict?deadline_ms=20", b"x", size=100)
        assert (await stalled.reply()).json()["code"] == "deadline_exceeded"
        service.gate.set()
        assert [(await wire.reply()).status for wire in (running, in_time)] == [200, 200]


@pytest.mark.slow
def test_with_kills_and_a_full_disk_every_answer_is_recorded_exactly_once(seven, tmp_path):
    def limit_files(size):
        for worker in server.workers():
            worker.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with serve(SHIPPED, "--workers", "2", "--record", str(tmp_path)) as server:
        trial = RecordTrial(server, seven)
        with trial.running(clients=4):
            trial.wait_for_answers(100)
            limit_files(1000)
            until(lambda: trial.statuses[503] > 10)
            limit_files(resource.RLIM_INFINITY)
            server.workers()[0].kill()
            trial.wait_for_answers(100)
            for process in server.processes():
                process.kill()
    assert (trial.miscounted(tmp_path), set(trial.statuses)) == ([], {200, 503})
