"""`--models`: several bundles in one service."""

import gc
import json
import shutil
import signal
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2
import numpy as np
import onnx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect

import demur
from demur.bundle.folder import GRAPH, write_bundle
from demur.bundle.split import LEAST_SHARED
from demur.cli import main
from demur.data.reviewed import read_verdicts
from demur.data.served import served_bundles
from demur.service.repository import Change, Repository
from demur.service.settings import Settings
from tests.conftest import ROOT, SHIPPED
from tests.harness.browser import browsing, needs_chromium, watched_page
from tests.harness.chaos.models import edited
from tests.harness.chaos.watching import count
from tests.harness.scraping import Scrape
from tests.harness.server import serve, until
from tests.harness.threaded import serving

KEY = {"authorization": "Bearer reviewer"}
ODD = "größe <b> 2%"
IN_URL = "gr%C3%B6%C3%9Fe%20%3Cb%3E%202%25"


@pytest.fixture
def folder(tmp_path):
    """Two products, a broken bundle, and what else lies about in such a folder."""
    (models := tmp_path / "models").mkdir()
    (models / "digits").symlink_to(SHIPPED)
    (models / ODD).symlink_to(ROOT / "models" / "cifar10")
    (shutil.copytree(SHIPPED, models / "broken") / GRAPH).write_bytes(b"half")
    (models / "lost+found").mkdir()
    (models / "notes.txt").touch()
    return models


def test_each_model_answers_under_its_name_and_a_broken_one_says_why(folder, seven):
    host = FastAPI()
    host.mount("/vision", demur.create_app(models=folder, device="cpu", api_key="k"))
    client = TestClient(host, "http://test/vision", headers={"authorization": "Bearer k"})
    assert client.post("/models/digits/predict", content=seven).json()["label"] == "7"
    [answer] = client.post(f"/models/{IN_URL}/predict/batch", files={"a": seven}).json()["results"]
    assert answer["model"] == client.get(f"/models/{IN_URL}").json()["model"]
    assert answer["model"].startswith("cifar10@")
    assert client.get("/v2/models/digits").json()["name"] == "digits"

    broken, *served = client.get("/models").json()["models"]
    assert [each["name"] for each in served] == ["digits", ODD]
    assert (broken["model"], "checksum" in broken["reloads"][-1]["cause"]) == (None, True)
    index = client.post("/v2/repository/index").json()
    assert [each["state"] for each in index] == ["UNAVAILABLE", "READY", "READY"]
    for path in ("/predict", "/models/broken/predict", "/v2/models/demur/infer"):
        assert "GET /models" in client.post(path, content=seven).text
        assert client.post(path, headers={"authorization": ""}).status_code == 401
    assert client.get("/models/digits/v2/models/other/ready").status_code == 404
    assert "/models/{name}/predict" in client.get("/openapi.json").json()["paths"]


def test_each_model_has_its_own_metrics(folder, seven):
    with TestClient(demur.create_app(models=folder, device="cpu")) as client:
        for name in ("digits", "digits", IN_URL, "unknown"):
            client.post(f"/models/{name}/predict", content=seven)
        metric = Scrape(client)
    for name in ("demur_predictions_total", "demur_recent_answers"):
        assert [metric(name, model_name=each) for each in ("digits", ODD)] == [2, 1]
    assert metric("demur_requests_total", model_name="digits", route="/predict", status="200") == 2
    assert [metric("demur_ood_total", model_name=each) for each in ("digits", ODD)] == [0, 1]
    assert {s.labels.get("model_name") for s in metric.samples} == {None, "digits", ODD}


def test_the_one_model_of_the_old_flag_is_listed_too_and_keeps_its_series(seven):
    client = TestClient(demur.create_app("mnist", device="cpu"))
    assert [each["name"] for each in client.get("/models").json()["models"]] == ["mnist"]
    assert client.post("/models/mnist/predict", content=seven).json()["label"] == "7"
    assert "model_name" not in client.get("/metrics").text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "a", "--model", "b"], "only once"),
        (["--model", "a", "--models", "b"], "not both"),
        (["--models", str(SHIPPED)], "give it as --model"),
        (["--models", str(ROOT / "nowhere")], "Cannot read --models"),
    ],
)
def test_flags_that_name_no_models_are_refused(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["serve", "--port", "0", *flags])
    assert message in f"{stop.value}{capsys.readouterr().err}"


def test_no_two_models_labels_are_mixed(folder, seven, tmp_path, database):
    captured, names = tmp_path / "captured", {"digits": "1", IN_URL: "cat"}
    settings = {"capture": captured, "audit_rate": 1, "review_key": "reviewer"}
    with TestClient(
        demur.create_app(models=folder, review_database=database, **settings)
    ) as client:
        ids = {
            n: client.post(f"/models/{n}/predict", content=seven).json()["capture_id"]
            for n in names
        }
        for name, label in names.items():
            statuses = {
                other == name: client.post(
                    f"/models/{name}/feedback",
                    json={"capture_id": each, "label": label},
                    headers=KEY,
                ).status_code
                for other, each in ids.items()
            }
            assert statuses == {True: 200, False: 404}
        until(lambda: client.get("/models/digits").json()["live"]["max_error"]["wrong"] == 1)
        assert Scrape(client)("demur_live_labelled", promise="max_error", model_name=ODD) == 0
        until(lambda: served_bundles(captured / "digits"))
        client.post("/models/digits/predict", content=seven)
    assert [[each.label for each in read_verdicts(captured / n)] for n in ("digits", ODD)] == [
        ["1"],
        ["cat"],
    ]

    out, queue = ["--out", tmp_path / "new"], ["--model", SHIPPED, "--queue", "audit"]

    def refuses_all(data, message):
        for command in (
            ["calibrate", SHIPPED, "--data", data, *out],
            ["compare", SHIPPED, SHIPPED, "--data", data],
            ["export-queue", data, *queue, *out],
        ):
            with pytest.raises(SystemExit, match=message):
                main([*map(str, command)])

    refuses_all(captured, "for each model")
    refuses_all(captured / ODD, "was served as 'digits'")
    with pytest.raises(SystemExit, match="was served as 'digits'"):
        main([*map(str, ["calibrate", SHIPPED, "--data", captured / ODD / "audit", *out])])
    with pytest.raises(demur.DemurError, match="a folder for each model"):
        demur.create_app("mnist", **settings)
    alone = settings | {"capture": captured / ODD, "review_database": database}
    with TestClient(demur.create_app("cifar10", **alone)) as client:
        client.post("/review/labels", headers=KEY).raise_for_status()
    refuses_all(captured / ODD, "was served as 'digits'")
    flags = ["--model", str(SHIPPED), "--queue", "audit", "--out", str(tmp_path / "out")]
    main(
        [
            "export-queue",
            str(captured / "digits"),
            *flags,
            *["--review-database", database] * bool(database),
        ]
    )
    assert len(list(tmp_path.glob("out/images/*"))) == 1

    (folder / "digits").unlink()
    (folder / "digits").symlink_to(ROOT / "models" / "cifar10")
    models = demur.create_app(models=folder, review_database=database, **settings).state.models
    assert (list(models.served), "whose captures" in models.reloads["digits"][-1].cause) == (
        [ODD],
        True,
    )


def test_captures_stay_their_products_without_review_and_after_a_start_alone(
    folder, seven, tmp_path
):
    captured = tmp_path / "captured"
    with TestClient(demur.create_app(models=folder, capture=captured, audit_rate=1)) as client:
        client.post(f"/models/{IN_URL}/predict", content=seven)
    for name in ("digits", ODD):
        with TestClient(demur.create_app("mnist", capture=captured / name, review_key="k")):
            until(lambda name=name: not served_bundles(captured / name)[-1].key)
    with pytest.raises(SystemExit, match="was served as 'digits'"):
        main(
            ["calibrate", "mnist", f"--data={captured / ODD / 'audit'}", f"--out={tmp_path / 'x'}"]
        )
    with pytest.raises(demur.DemurError, match="a folder for each model"):
        demur.create_app("mnist", capture=captured)


@pytest.mark.parametrize("lost", [["labels.jsonl"], ["labels.jsonl", ".labels.store"]], ids=str)
def test_labels_that_only_the_store_has_follow_their_folder_to_several_models(
    folder, seven, tmp_path, database, lost
):
    """Without both files, it is as the first release left it."""
    alone, captured = tmp_path / "alone", tmp_path / "captured"
    settings = {"audit_rate": 1, "review_key": "reviewer", "review_database": database}
    with TestClient(demur.create_app("mnist", capture=alone, **settings)) as client:
        capture_id = client.post("/predict", content=seven).json()["capture_id"]
        client.post("/feedback", json={"capture_id": capture_id, "label": "1"}, headers=KEY)
    for name in lost:
        (alone / name).unlink()
    (alone / ".labels.lock").touch()
    shutil.move(alone, captured / "digits")
    app = demur.create_app(models=folder, capture=captured, **settings)
    with TestClient(app) as client:
        assert client.get("/models/digits").json()["live"]["max_error"]["wrong"] == 1


def test_an_alias_hides_no_product(tmp_path):
    shutil.copytree(SHIPPED, tmp_path / "versions" / "1")
    shutil.copytree(SHIPPED, tmp_path / "digits")
    (tmp_path / "default").symlink_to("digits")
    (tmp_path / "linked").symlink_to("versions/1")
    served = demur.create_app(models=tmp_path).state.models.served
    assert sorted(served) == ["default", "digits", "linked"]


def test_decisions_from_before_the_move_to_several_models_stay_their_models(
    seven, tmp_path, capsys
):
    models, captured, record = (tmp_path / name for name in ("models", "captured", "record"))
    settings = {"capture": captured, "record": record, "audit_rate": 1, "review_key": "reviewer"}
    with TestClient(demur.create_app("mnist", **settings)) as client:
        client.post("/predict?part=early", content=seven)
        until(lambda: served_bundles(captured))
    shutil.move(captured.rename(tmp_path / "moved"), captured / "digits")
    for name in ("digits", "another"):
        shutil.copytree(SHIPPED, models / name)
    with TestClient(demur.create_app(models=models, **settings)) as client:
        client.post("/models/another/predict?part=other", content=seven)
        replies = [
            client.post(f"/models/{name}/feedback", json={"part": part, "label": "1"}, headers=KEY)
            for name, part in (("digits", "early"), ("digits", "other"), ("another", "early"))
        ]
    assert [reply.status_code for reply in replies] == [200, 404, 404]
    main(["decisions", str(record), "--captures", str(captured), "--format", "jsonl"])
    assert [json.loads(x)["truth"] for x in capsys.readouterr().out.splitlines()] == ["1", None]


def test_one_models_captures_are_not_passed_over(tmp_path):
    shutil.copytree(SHIPPED, tmp_path / "digits")
    captured = shutil.copytree(ROOT / "tests" / "fixtures" / "labels-2", tmp_path / "earlier")
    with pytest.raises(demur.DemurError, match="holds one model's captures"):
        demur.create_app(models=tmp_path, capture=captured)
    shutil.move(captured, tmp_path / "captured" / "digits")
    app = demur.create_app(models=tmp_path, capture=tmp_path / "captured", review_key="k")
    assert app.state.models.served["digits"].live().audit.labelled == 1


def test_a_reload_never_leaves_the_service_with_no_model(tmp_path):
    def reload():
        list(repository.scan(change := Change()))
        repository.commit(change)

    repository = Repository(Settings(models=tmp_path))
    shutil.copytree(SHIPPED, tmp_path / "old")
    reload()
    ((tmp_path / "old").rename(tmp_path / "new") / GRAPH).write_bytes(b"half")
    reload()
    assert list(repository.served) == ["old"]
    assert [repository.reloads[name][-1].outcome for name in ("old", "new")] == ["failed"] * 2


def test_a_dropped_model_leaves_memory_with_no_collection(folder, seven, tmp_path):
    """A worker's first models are frozen, and no collection would find them."""
    app = demur.create_app(
        models=folder, capture=tmp_path, audit_rate=1, review_key="k", record=tmp_path / "r"
    )
    with TestClient(app) as client:
        client.post("/models/digits/predict", content=seven)
        predictor = weakref.ref(app.state.models.served["digits"].predictor)
        gc.freeze()
        try:
            app.state.models.switch({}, [ODD])
            client.post(f"/models/{IN_URL}/predict", content=seven)
            until(lambda: predictor() is None)
        finally:
            gc.unfreeze()


@pytest.mark.slow
def test_reloads_add_replace_and_drop_models_with_no_failed_request(bundle, seven, tmp_path):
    graph = onnx.load_from_string(bundle.graph)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(LEAST_SHARED, "u1"), "x"))
    large = replace(bundle, graph=graph.SerializeToString())  # So that they share it.
    for name in ("stays", "changes", "goes"):
        write_bundle(tmp_path / name, edited(large, name="first"), {})
    statuses, stop = Counter(), threading.Event()

    def load(name):
        with httpx2.Client(base_url=server.url, timeout=60, trust_env=False) as client:
            while not stop.wait(0.01):
                statuses[client.post(f"/models/{name}/predict", content=seven).status_code] += 1

    def reloaded(number):
        server.process.send_signal(signal.SIGHUP)
        until(lambda: count(server, "demur_reloads_total") == number)
        return listed()

    def listed():
        return {
            each["name"]: ((each["model"] or "").partition("@")[0], each["reloads"][-1]["outcome"])
            for each in server.client.get("/models").json()["models"]
        }

    with (
        serve(tmp_path, "--workers", "1", flag="--models") as server,
        ThreadPoolExecutor(2) as pool,
    ):
        clients = [pool.submit(load, name) for name in ("stays", "changes")]
        try:
            for name in ("changes", "comes"):
                write_bundle(tmp_path / name, edited(large, name="second"), {})
            shutil.rmtree(tmp_path / "goes")
            expected = {"stays": ("first", "added"), "goes": ("", "dropped")}
            assert reloaded(1) == expected | {
                "changes": ("second", "replaced"),
                "comes": ("second", "added"),
            }
            assert 'model_name="goes"' not in server.client.get("/metrics").text

            write_bundle(tmp_path / "changes", edited(large, classes=list("abcdefghij")), {})
            (tmp_path / "comes" / "manifest.json").unlink()
            expected |= dict.fromkeys(["changes", "comes"], ("second", "failed"))
            assert reloaded(2) == expected
            assert (
                "shares no class"
                in server.client.get("/models/changes").json()["reloads"][-1]["cause"]
            )
        finally:
            stop.set()
        assert ([each.result() for each in clients], set(statuses)) == ([None, None], {200})
        server.workers()[0].kill()
        until(lambda: server.log.read_text().count("as 'stays'") == 2)
        assert listed() == expected


@pytest.mark.slow
@needs_chromium
def test_both_pages_have_a_chooser_and_the_review_page_a_shift_report(folder, seven, tmp_path):
    settings = {"capture": tmp_path / "captured", "audit_rate": 1, "review_key": "k"}
    app = demur.create_app(models=folder, record=tmp_path / "record", **settings)
    with (
        serving(app) as address,
        browsing(f"http://{address}") as context,
        watched_page(context) as page,
    ):
        for name in ("digits", IN_URL, IN_URL):
            httpx2.post(f"http://{address}/models/{name}/predict", content=seven, trust_env=False)
        page.goto("/")
        expect(page.locator("#model")).to_contain_text("mnist@")
        page.select_option("#models", ODD)
        expect(page.locator("#model")).to_contain_text("cifar10@")

        page.goto("/review")
        page.fill("#key", "k")
        page.keyboard.press("Enter")
        expect(page.locator("#choices button").first).to_contain_text("0")
        page.select_option("#models", ODD)
        expect(page.locator("#choices button").first).to_contain_text("airplane")
        page.wait_for_selector("body:not([aria-busy=true])")
        page.keyboard.press("r")
        report = page.frame_locator("#sheet")
        expect(report.locator("dd[id]")).to_have_text(["2", "0", "0", "2", "0"])
        expect(report.locator("img")).to_have_count(2)
