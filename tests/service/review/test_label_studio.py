"""The exports have the shapes that Label Studio 1.23 writes."""

import json
from xml.etree import ElementTree

import pytest

from demur.cli import main
from demur.data.reviewed import read_verdicts
from tests.conftest import SHIPPED
from tests.harness.server import png

WHEN = "2026-01-05T09:15:02.513742Z"


@pytest.fixture
def queue(start, digits, tmp_path):
    client = start(audit_rate=0)
    client.ids = [client.capture(png(~image)) for image in digits[0][:5]]

    def run(command, *words):
        main([command, str(tmp_path / "captured"), *map(str, words), "--model", str(SHIPPED)])

    def take_in(tasks, *flags, encoding="utf-8"):
        (tmp_path / "export.json").write_text(json.dumps(tasks), encoding)
        run("import-labels", tmp_path / "export.json", *flags)
        given = {each.id: each.verdict for each in read_verdicts(tmp_path / "captured")}
        return [" ".join(given.get(each, ["waiting"])).strip() for each in client.ids]

    client.run, client.take_in = run, take_in
    return client


def task(capture_id, *choices):
    """Of an uploaded file. A choice of None is a skip."""
    annotations = [
        {
            "was_cancelled": choice is None,
            "updated_at": WHEN,
            "result": [{"type": "choices", "value": {"choices": [choice]}}] if choice else [],
        }
        for choice in choices
    ]
    name = f"57c82ae6-{capture_id}.jpg"
    return {
        "data": {"image": f"/data/upload/1/{name}"},
        "file_upload": name,
        "annotations": annotations,
    }


def test_an_export_is_taken_off_the_page(queue, tmp_path):
    queue.say(queue.ids[0], label='<b>"a" & b', new_class=True)
    queue.run("export-queue", "--queue", "deferred", "--out", tmp_path / "a b", "--count", 3)
    tasks = json.loads((tmp_path / "a b" / "tasks.json").read_text())
    exported = [each["data"]["capture_id"] for each in tasks]
    assert tasks[0]["data"]["image"] == f"/data/local-files/?d=a%20b/images/{exported[0]}.jpg"
    assert {path.stem for path in tmp_path.glob("a b/images/*")} == set(exported)
    assert all(each["predictions"][0]["result"][0]["from_name"] == "label" for each in tasks)
    choices = ElementTree.parse(tmp_path / "a b" / "interface.xml").iter("Choice")
    assert [each.get("value") for each in choices][-3:] == ["9", '<b>"a" & b', "(foreign)"]
    assert {queue.next("deferred")["item"]["capture_id"]} == set(queue.ids[1:]) - set(exported)


def test_no_image_is_exported_twice_or_held_by_an_export_that_failed(queue, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="Cannot write"):
        queue.run("export-queue", "--queue", "deferred", "--out", tmp_path / "file" / "out")
    for name in ("first", "second"):
        queue.run("export-queue", "--queue", "deferred", "--out", tmp_path / name, "--count", 3)
    assert sorted(path.stem for path in tmp_path.glob("*/images/*")) == sorted(queue.ids)
    with pytest.raises(SystemExit, match="No image of that queue is waiting"):
        queue.run("export-queue", "--queue", "deferred", "--out", tmp_path / "third")


def test_audit_tasks_are_blind(queue, start, seven, tmp_path):
    start().capture(seven)
    queue.run("export-queue", "--queue", "audit", "--out", tmp_path / "out")
    [only] = json.loads((tmp_path / "out" / "tasks.json").read_text())
    assert (list(only), list(only["data"])) == (["data"], ["image", "capture_id"])


def test_json_with_skips_disagreements_and_strangers(queue, capsys):
    choices = [["3", None, "3"], ["(foreign)"], [None], ["1", "2"], []]
    tasks = [task(each, *chosen) for each, chosen in zip(queue.ids, choices, strict=True)]
    states = queue.take_in([*tasks, task("holiday", "1")], encoding="utf-8-sig")
    assert states == ["labelled 3", "foreign", "skipped", "waiting", "waiting"]
    printed = capsys.readouterr().out
    assert "1 have labels that disagree" in printed
    assert "1 are of no capture" in printed
    queue.say(queue.ids[0], label="8")
    assert queue.take_in(tasks)[0] == "labelled 8"


def test_a_second_question_is_no_label(queue):
    def answered(**choices):
        result = [{"from_name": name, "value": {"choices": [choices[name]]}} for name in choices]
        return [task(queue.ids[0]) | {"annotations": [{"result": result}]}]

    assert queue.take_in(answered(quality="sharp", label="3"))[0] == "labelled 3"
    with pytest.raises(SystemExit, match=r"\['digit', 'quality'\].*--question"):
        queue.take_in(answered(quality="sharp", digit="4"))
    states = queue.take_in(answered(quality="sharp", digit="4"), "--question", "digit")
    assert states[0] == "labelled 4"


def test_in_json_min_an_imported_guess_does_not_win_over_the_answer(queue):
    rows = [{"image": f"/data/upload/3/0a1b2c3d-{queue.ids[0]}.jpg", "label": "1", "choice": "7"}]
    assert queue.take_in(rows)[0] == "waiting"
    assert queue.take_in(rows, "--question", "choice")[0] == "labelled 7"


def test_json_min_and_new_classes(queue):
    rows = [{"image": f"/data/upload/3/0a1b2c3d-{each}_Xy12AbC.jpg", "id": 1} for each in queue.ids]
    rows[0]["label"], rows[1]["choice"], rows[2]["label"] = "4", "dent", {"choices": ["1", "2"]}
    with pytest.raises(SystemExit, match="--new-class 'dent'"):
        queue.take_in(rows)
    assert queue.next("deferred")["counts"]["deferred"]["waiting"] == 5
    states = queue.take_in(rows, "--new-class", "dent")
    assert states == ["labelled 4", "labelled dent", "waiting", "waiting", "waiting"]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([1], "no list of objects"),
        ([], "no annotation"),
        ([task("x", "1")], "is a capture in"),
    ],
)
def test_other_files_are_refused(queue, tasks, message):
    with pytest.raises(SystemExit, match=message):
        queue.take_in(tasks)
