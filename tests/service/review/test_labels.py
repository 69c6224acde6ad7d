"""The label store, through `/feedback` and the review page's routes."""

import base64
import copy
import gzip
import io
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from demur.data import labels
from demur.service.review import capture
from demur.service.review.folder import CaptureFolder
from demur.service.settings import Settings
from tests.conftest import ROOT
from tests.harness.scraping import Scrape
from tests.harness.server import png
from tests.service.review.conftest import KEY

BLANK = png(np.zeros((28, 28), np.uint8))


def test_review_is_off_unless_asked_for(start, seven, tmp_path):
    client = start(review_key=None, audit_rate=0)
    assert "capture_id" not in client.post("/predict", content=seven).json()
    assert client.say(client.capture(BLANK), label="1").status_code == 404
    assert (client.get("/review").status_code, client.live()) == (404, None)
    assert not list(tmp_path.glob("captured/labels*"))


def test_each_key_opens_only_its_own_routes(start, seven):
    client, predicting = start(api_key="client"), {"authorization": "Bearer client"}
    capture_id = client.post("/predict", content=seven, headers=predicting).json()["capture_id"]
    routes = ["next", "explain", "warnings", "promises", "labels", "thumbnail", "merge"]
    for path in ("/feedback", *(f"/review/{route}" for route in routes)):
        assert [client.post(path, headers=h).status_code for h in ({}, predicting)] == [401, 401]
    assert client.post("/predict", content=seven, headers=KEY).status_code == 401
    assert client.say(capture_id, label="7").status_code == 200


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"review_key": "k"}, "needs --capture"),
        ({"review_key": "k\n", "capture": "c", "api_key": "k"}, "must differ"),
        ({"review_database": "postgresql://a/b"}, "needs --review-key"),
        ({"evict_unlabelled": True, "capture": "c"}, "needs --review-key"),
        ({"review_database": "mysql://a/b"}, "starts with postgresql://"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        Settings(**settings)


def test_a_repeat_leaves_no_trace_and_a_correction_keeps_the_history(start, seven, database):
    first, second = start(review_database=database), start(review_database=database)
    capture_id = first.capture(seven)
    for verdict in ({"label": "1"}, {"label": "1"}, {"foreign": True}, {"label": 7}):
        receipt = second.say(capture_id, **verdict).json()
    assert (receipt["state"], receipt["label"]) == ("labelled", "7")
    history = [(each["state"], each["label"]) for each in receipt["history"]]
    assert history == [("labelled", "1"), ("foreign", None), ("labelled", "7")]
    for unknown in ("20260101T000000Z-000000000000", "../x", "a\0"):
        assert first.say(unknown, label="7").status_code == 404


def test_a_class_is_added_only_on_purpose(start, seven):
    client = start()
    one, other = client.capture(seven), client.capture(seven)
    assert '"new_class": true' in client.say(one, label="dent").json()["detail"]
    assert client.say(one, label="de\u0301nt ", new_class=True).json()["label"] == "dént"
    assert "Perhaps 'dént'" in client.say(other, label="dent").json()["detail"]
    for name in ("DÉNT", "Foreign", "(foreign)", "unlabeled", "a\nb", " ", "x" * 201):
        assert client.say(other, label=name, new_class=True).status_code == 422
    assert client.say(other, label="dént").status_code == 200
    for capture_id in (one, other):
        client.say(capture_id, undo=True)
    assert "dént" not in client.next("audit")["classes"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('\ufeff{"capture_id": "ID", "label": "7", "foreign": false}', 200),
        ('{"capture_id": "ID"}', 422),
        ('{"capture_id": "ID", "label": "7", "foreign": true}', 422),
        ('{"capture_id": "ID", "lable": "7"}', 422),
        ('{"capture_id": "ID", "label": "\\ud800"}', 422),
        ("[", 422),
        (" " * 9000, 413),
    ],
    ids=range(7),
)
def test_the_body_is_json_whatever_its_content_type(start, seven, body, status):
    client = start()
    content = body.replace("ID", client.capture(seven))
    assert client.post("/feedback", content=content, headers=KEY).status_code == status


def test_an_id_is_given_only_for_an_image_that_was_kept(start, seven, tmp_path):
    client = start(max_capture_bytes=2 * 4 * 4096)
    ids = [client.post("/predict", content=seven).json().get("capture_id") for _ in range(4)]
    assert ids[2:] == [None, None]
    assert [client.say(each, label="7").status_code for each in ids[:2]] == [200, 200]
    client.post("/predict", content=seven)
    assert len(list(tmp_path.glob("captured/audit/*.png"))) == 2


def test_a_stalled_disk_holds_up_one_answer(start, seven, monkeypatch):
    client, release = start(), threading.Event()
    monkeypatch.setattr(CaptureFolder, "put", lambda *_: release.wait(60) and False)
    for timeout in (0.01, 600):
        monkeypatch.setattr(capture, "WRITE_TIMEOUT", timeout)
        assert "capture_id" not in client.post("/predict", content=seven).json()
        assert "demur_captures_total{" not in client.get("/metrics").text
    release.set()


def test_a_released_capture_folder_can_be_labelled(start, predictor, tmp_path, database):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "capture-1", tmp_path / "captured")
    (folder / "audit" / "20260101T000000Z-000000000000.audit.png").touch()
    answered_then = copy.copy(predictor)
    answered_then.names_in_store = predictor.bundle_id, "mnist@3928d1c4"
    client = start(answered_then, review_database=database)
    view = client.next("audit")
    assert [view["counts"][queue]["waiting"] for queue in ("audit", "deferred")] == [2, 0]
    assert client.say("20261226T083614Z-1377cdc9726f", label="1").status_code == 200
    assert client.live()["max_error"]["wrong"] == 1


def test_deferred_images_come_by_their_margin_and_audit_images_blind(start, digits):
    client = start(audit_rate=0)
    answers = [client.post("/predict", content=png(~x)).json() for x in digits[0][:8]]
    margins = {
        a["capture_id"]: a["confidence"] - a["probabilities"][1]["probability"] for a in answers
    }
    audited = start().capture(BLANK)
    for expected in sorted(margins, key=margins.get):
        item = client.next("deferred")["item"]
        assert (item["capture_id"], item["answer"]["ood"]) == (expected, True)
        client.say(expected, skip=True)
    assert client.next("deferred")["item"] is None
    item = client.next("audit")["item"]
    assert (item["capture_id"], item["answer"]) == (audited, None)
    statuses = [
        client.post("/review/explain", params={"capture_id": each}, headers=KEY).status_code
        for each in (audited, expected)
    ]
    assert statuses == [403, 200]


def test_no_two_reviewers_are_handed_one_image(start, seven, database, monkeypatch):
    clients = [start(review_database=database) for _ in range(2)]
    # FastAPI builds its routes at first use, under a warnings filter that is not thread-safe.
    assert [client.next("audit")["item"] for client in clients] == [None, None]
    ids = [clients[0].capture(seven) for _ in range(12)]
    with ThreadPoolExecutor(8) as pool:
        views = list(pool.map(lambda n: clients[n % 2].next("audit", f"r{n}"), range(14)))
    handed = [view["item"] and view["item"]["capture_id"] for view in views]
    assert sorted(filter(None, handed)) == sorted(ids)
    holder = next(n for n, each in enumerate(handed) if each)
    assert clients[0].next("audit", f"r{holder}")["item"]["capture_id"] == handed[holder]
    later = time.time() + labels.LEASE + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert clients[0].next("audit", "late")["item"]["capture_id"] == min(ids, key=lambda i: i[-12:])


def test_an_image_that_was_moved_away_waits_again_when_it_is_back(start, seven, tmp_path):
    client = start()
    capture_id = client.capture(seven)
    (tmp_path / "captured/audit").rename(tmp_path / "away")
    assert client.next("audit")["item"] is None
    (tmp_path / "away").rename(tmp_path / "captured/audit")
    assert start().next("audit")["item"]["capture_id"] == capture_id


def test_a_reviewer_sees_any_format_upright_and_whole(start):
    client, file, exif = start(), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (3000, 1500), "red").save(file, "WEBP", exif=exif, method=0)
    client.capture(file.getvalue())
    shown = base64.b64decode(client.next("audit")["item"]["image"].partition(",")[2])
    with Image.open(io.BytesIO(shown)) as image:
        assert (image.size, image.getpixel((9, 9))[1] < 9) == ((1024, 2048), True)


def test_the_live_error_alarms_for_one_model_and_survives_a_restart(start, predictor, seven):
    client = start()
    ids = [client.capture(seven) for _ in range(8)]
    for capture_id in ids[:2]:
        client.say(capture_id, label="7")
    client.say(ids[2], skip=True)
    client.say(start(audit_rate=0).capture(BLANK), label="3")
    assert Scrape(client.catch_up())("demur_promise_violated", promise="max_error") == 0
    for capture_id in ids[3:7]:
        client.say(capture_id, label="1")
    client.say(ids[7], foreign=True)

    live = start().live()
    state = {"waiting_since": None, "cause": None, "stopped": False}
    assert live["audit"] == {"captured": 8, "labelled": 7, "skipped": 1} | state
    error = live["max_error"]
    assert (error["labelled"], error["wrong"], error["violated"]) == (7, 5, True)
    assert predictor.promises.max_error.rate < error["lower"] < 5 / 7 < error["upper"]
    assert [live["ood_rate"][name] for name in ("labelled", "wrong", "violated")] == [6, 0, False]
    assert Scrape(client.catch_up())("demur_promise_violated", promise="max_error") == 1
    successor = copy.copy(predictor)
    successor.names_in_store = "another bundle", "mnist@00000000"
    assert start(successor).live()["max_error"]["labelled"] == 0


def test_feedback_on_deferred_images_alone_raises_no_alarm(start, seven):
    client = start()
    accepted, deferred = (
        [client.capture(x) for _ in range(n)] for x, n in ((seven, 60), (BLANK, 6))
    )
    for capture_id in deferred:
        client.say(capture_id, label="1")
    assert [client.live()["ood_rate"][name] for name in ("labelled", "violated")] == [1, False]
    for capture_id in accepted:
        client.say(capture_id, label="7")
    assert client.live()["ood_rate"]["labelled"] == 66


def test_feedback_may_be_compressed(start, seven):
    client, headers = start(), KEY | {"content-encoding": "gzip"}
    body = json.dumps({"capture_id": client.capture(seven), "label": "7"}).encode()
    for sent, status in ((body, 200), (body + b" " * 9000, 413)):
        reply = client.post("/feedback", content=gzip.compress(sent), headers=headers)
        assert reply.status_code == status


def test_an_answer_of_the_open_inference_protocol_can_be_labelled(start, seven):
    image = {"name": "image", "datatype": "BYTES", "shape": [2]}
    image["data"] = [base64.b64encode(each).decode() for each in (seven, BLANK)]
    client = start(audit_rate=0)
    outputs = client.post("/v2/models/demur/infer", json={"inputs": [image]}).json()["outputs"]
    [(accepted, deferred)] = [each["data"] for each in outputs if each["name"] == "capture_id"]
    assert (accepted, client.say(deferred, foreign=True).status_code) == ("", 200)


def test_a_verdict_replaces_only_the_one_that_was_seen(start, seven, database):
    client = start(review_database=database)
    capture_id = client.capture(seven)
    first = client.say(capture_id, label="7", replaces=0).json()
    refused = client.say(capture_id, label="1", replaces=0)
    assert (refused.status_code, "'7'" in refused.json()["detail"]) == (409, True)
    repeated = client.say(capture_id, label="7", replaces=0).json()
    assert (first["changed"], repeated) == (True, first | {"changed": False})
    assert client.say(capture_id, undo=True, replaces=first["revision"]).json()["changed"]


def test_labels_are_found_by_verdict_time_and_dispute_and_merged(start, seven, database):
    client = start(review_database=database)
    right, wrong, typed, foreign, _ = (client.capture(seven) for _ in range(5))
    client.say(right, label="7")
    between = client.say(wrong, label="1").json()["revision"]
    client.say(typed, label="sevn", new_class=True)
    client.say(foreign, foreign=True)

    def found(**query):
        return [item["capture_id"] for item in client.ask("labels", **query).json()["items"]]

    assert found() == [foreign, typed, wrong, right]
    assert found(disputed=True) == found(since=between) == [foreign, typed, wrong]
    assert found(until=between) == found(state="labelled", label="7") == found(offset=3) == [right]
    assert client.ask("merge", {"label": "1", "into": "7"}).status_code == 422
    assert client.ask("merge", {"label": "sevn", "into": "Sevn"}).json() == {"changed": 1}
    assert client.ask("merge", {"label": "Sevn", "into": "7"}).json() == {"changed": 1}
    assert found(state="labelled", label="7") == [typed, right]
    assert client.live()["max_error"]["wrong"] == 2


def test_the_present_models_recent_audit_images_come_first(start, predictor, seven, tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "capture-1", tmp_path / "captured")
    client = start()
    ids = [client.capture(seven) for _ in range(8)]
    for path in tmp_path.glob(f"captured/audit/{ids[0]}*"):
        shutil.copy(path, path.with_name(path.name.replace(ids[0], f"20200101T000000Z-{0:012}")))
    client = start()
    handed = [client.next("audit", f"r{n}")["item"]["capture_id"] for n in range(11)]
    assert (set(handed[:8]), handed[8][:4]) == (set(ids), "2020")
