import base64
import csv
import hashlib
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from demur.bundle.folder import write_bundle
from demur.commands.predict import PredictOptions, predict
from demur.decisions.search import Query, RecordReader
from demur.promises.terms import Caveat
from demur.service.settings import Settings
from demur.terminal import run_command
from tests.conftest import ROOT
from tests.harness.apps import create_app

HOUSE = (ROOT / "examples" / "house.png").read_bytes()
COMMAND = [sys.executable, "-m", "demur", "predict", "--device", "cpu"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names that only Linux allows")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = 0
        try:
            run_command("demur predict", PredictOptions, predict, ["--device", "cpu", *words])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        records = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
        return SimpleNamespace(status=status, out=out, err=err, records=records)

    return run


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def test_a_line_is_the_http_answer_and_its_path(run, predictor, seven):
    put({"a.png": seven})
    with TestClient(create_app(predictor, Settings())) as client:
        expected = client.post("/predict?top_k=2&members=true", content=seven).json()
    result = run("a.png", "--top-k", "2", "--members")
    assert (result.status, result.records) == (0, [{"path": "a.png", **expected}])


def test_bad_files_keep_their_places_and_set_the_status(run, seven):
    put({"in/a.png": seven[:60], "in/b": seven, "in/c.png": b"", "in/d/e.JPG": b"text"})
    put({"in/.DS_Store": b"x", "in/notes.txt": b"x", "in/.git/f.png": seven, "none/a.md": b"x"})
    Path("in/broken").symlink_to("nowhere")
    Path("in/d/circle").symlink_to("..")
    os.mkfifo("in/pipe")
    result = run("in", "--top-k", "1", "absent.png", "none")
    assert [(r["path"], r.get("label") or r["error"]["code"]) for r in result.records] == [
        ("in/a.png", "damaged_image"),
        ("in/b", "7"),
        ("in/broken", "unreadable_file"),
        ("in/c.png", "missing_image"),
        ("in/d/e.JPG", "unsupported_image"),
        ("absent.png", "unreadable_file"),
        ("none", "missing_image"),
    ]
    assert result.status == 3
    assert "in/a.png: The image is damaged" in result.err
    assert result.err.endswith("1 accepted, 0 deferred, 6 failed.\n")


def test_a_forgotten_model_and_a_bundles_caveats_are_pointed_out(run, bundle, seven):
    put({"a.png": seven})
    assert "the default model, mnist" in run("a.png").err
    manifest = bundle.manifest.model_copy(
        update={"caveats": [Caveat(kind="note", text="It is approximate.")]}
    )
    write_bundle(Path("model"), replace(bundle, manifest=manifest), {})
    remarks = run("a.png", "--model", "model").err.splitlines()
    assert remarks == ["Warning: It is approximate.", "1 accepted, 0 deferred, 0 failed."]


def test_the_table_never_rounds_to_certainty(run, seven):
    put({"a.png": seven})
    assert ">99.9%" in run("a.png", "--format", "table").out


def test_a_huge_file_is_not_read(run):
    with Path("film.mp4").open("wb") as file:
        file.truncate(2**33)
    assert run("film.mp4").records[0]["error"]["code"] == "body_too_large"


def test_rates_change_the_answer_or_stop_the_run(run, seven):
    put({"a.png": seven})
    assert not run("a.png").records[0]["ood"]
    assert run("a.png", "--ood-rate", "0.999").records[0]["ood"]
    refused = run("a.png", "--ood-rate", "1e-6")
    assert "calibration images" in refused.status
    assert not refused.out


@pytest.mark.parametrize("form", ["table", "jsonl", "csv"])
def test_names_stay_text(run, bundle, seven, form):
    classes = [f"=1+{digit}\x1b[2J[red]\n" for digit in range(10)]
    manifest = bundle.manifest.model_copy(update={"classes": classes})
    write_bundle(Path("model"), replace(bundle, manifest=manifest), {})
    names = ["@\x1b]0;x\x07\n.png", os.fsdecode(b"caf\xe9.png"), "-\x9b\u202e.png"]
    put(dict(zip(names, [seven, seven, b"bad"], strict=True)))

    result = run("--model", "model", "--format", form, "--", *names)
    lines = result.out.split("\n")[:-1]
    assert len(lines) == 3 + (form != "jsonl")
    assert all(line.isprintable() for line in lines + result.err.split("\n"))
    if form == "table":
        assert r"=1+7\x1b[2J[red]\n" in lines[2]
        assert lines[2].endswith(r"caf\xe9.png")
    elif form == "jsonl":
        assert [result.records[0]["path"], result.records[0]["label"]] == [names[0], classes[7]]
        assert base64.b64decode(result.records[1]["path_base64"]) == b"caf\xe9.png"
    else:
        rows = list(csv.DictReader(io.StringIO(result.out)))
        assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
        assert [row["index"] for row in rows] == ["7", "7", ""]
        assert rows[2]["error"] == "unsupported_image"


def test_review_gets_every_deferred_image_once_and_loses_nothing(run, seven):
    houses = {f"in/{name}": HOUSE + name.encode() for name in ("a/x.png", "b/x.png", "y" * 255)}
    put({**houses, "in/seven.png": seven, "in/review/x.deferred.png": b"somebody's"})
    first, second = (run("in", "--review", "in/review") for _ in range(2))
    assert (first.status, first.records) == (0, second.records)
    copies = {r["path"]: Path(r["copy"]).read_bytes() for r in first.records if "copy" in r}
    assert copies == houses
    assert Path("in/review/x.deferred.png").read_bytes() == b"somebody's"
    assert len(list(Path("in/review").glob("*.deferred.*"))) == 4


def test_a_copy_that_fails_is_reported_and_the_answer_is_kept(run, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    put({"a.png": HOUSE})
    monkeypatch.setattr("demur.commands.predict._create", refuse)
    result = run("a.png", "--review", "review")
    assert (result.status, result.records[0]["defer"]) == (3, True)
    assert "a.png: Cannot copy it to review: No space left" in result.err
    assert "Cannot write to --review a.png" in run("a.png", "--review", "a.png").status


def test_a_closed_pipe_ends_the_run_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "examples"], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_terminal_gets_a_table_and_a_bar():
    screen, terminal = os.openpty()
    command = [*COMMAND, "examples/seven.png", "examples/house.png"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=ROOT, stdout=terminal, stderr=terminal, env=environment):
        shown = b""
        os.close(terminal)
        while b"failed." not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert all(part in shown for part in (b"Verdict", b"accept   7", b"defer ", b"2/2"))


def test_the_record_has_each_answer_and_refusal_with_the_time_that_was_printed(run, seven):
    put({"in/a.png": seven, "in/b.png": b"text", "in/c.png.tmp": seven})
    lines = run("in", "absent.png", "--record", "in/record").records
    entries = list(RecordReader(Path("in/record")).find(Query()))
    assert [(d.part, d.label or d.error, d.sha256) for _, _, d in entries] == [
        ("a.png", "7", hashlib.sha256(seven).hexdigest()),
        ("b.png", "unsupported_image", hashlib.sha256(b"text").hexdigest()),
        ("absent.png", "unreadable_file", None),
    ]
    time, _, first = entries[0]
    assert (time, first.model.id) == (datetime.fromisoformat(lines[0]["time"]), lines[0]["model"])
    assert (first.confidence, first.source) == (lines[0]["confidence"], f"{Path.cwd()}/in/a.png")
    [row, _] = csv.DictReader(
        io.StringIO(run("in", "--record", "in/record", "--format", "csv").out)
    )
    assert datetime.fromisoformat(row["time"]) >= time


def test_no_answer_is_given_without_its_record(run, seven):
    put({"a.png": seven})
    result = run("a.png", "--record", "a.png")
    assert "Cannot write to --record" in result.status
    assert not result.out


def test_it_takes_either_paths_or_a_folder_to_watch(run):
    assert run().status == run("a.png", "--watch", ".").status == 2
    assert "--watch absent is not a folder" in run("--watch", "absent").status
