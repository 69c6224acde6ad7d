import csv
import io
import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from demur.cli import main
from demur.decisions.record import Decision, Model, RecordWriter

CLASSIFIER = Model("sorter", "sorter@1", None, '{"promises": []}')
INSPECTION = Model("caps", "caps@2", "good", "{}")
FORMULA = "=1+1\x1b[2J\n"


@pytest.fixture
def run(tmp_path, capsys):
    with closing(RecordWriter(tmp_path)) as writer:
        old = [Decision(CLASSIFIER, "007", "ab", "ok", 0.5, False, False, "")]
        writer.write(old, datetime(2020, 1, 2, 3, tzinfo=UTC))
        decisions = [
            Decision(CLASSIFIER, "7", label="dent", defer=False),
            Decision(CLASSIFIER, "doubt", label="dent", defer=True),
            Decision(INSPECTION, "crack", label="crack", defer=True),
            Decision(INSPECTION, "odd", label="good", defer=True),
            Decision(INSPECTION, "fine", label="good", defer=False),
            Decision(part=FORMULA, error="damaged_image"),
        ]
        writer.write(decisions, datetime.now(UTC) - timedelta(hours=1))

    def run(*words):
        main(["decisions", str(tmp_path), *words])
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--part 7", ["7"]),
        ("--until 2h", ["007"]),
        ("--since 2020-01-02T05:00+02:00 --until 2020-02-01", ["007"]),
        ("--until 2020-01-02T03:00Z", []),
        ("--model caps", ["crack", "odd", "fine"]),
        ("--model sorter@1 --since 1d", ["7", "doubt"]),
        ("--verdict passed", ["007", "7", "fine"]),
        ("--verdict passed --good ok", ["007", "fine"]),
        ("--verdict rejected --good ok", ["7", "crack"]),
        ("--verdict deferred --good ok", ["doubt", "odd"]),
        ("--verdict refused", [FORMULA]),
    ],
)
def test_filters(run, flags, parts):
    out, err = run(*flags.split())
    assert [json.loads(line)["part"] for line in out.splitlines()] == parts
    assert ("No such decision" in err) == (not parts)


def test_a_json_line(run):
    assert json.loads(run("--part", "007").out) == {
        "time": "2020-01-02T03:00:00.000Z", "part": "007", "verdict": "passed", "label": "ok",
        "confidence": 0.5, "ood": False, "defer": False, "reasons": [], "error": None,
        "model_name": "sorter", "model": "sorter@1", "sha256": "ab", "source": None,
        "request_id": None, "capture_id": None, "truth": None, "limits": {"promises": []},
    }  # fmt: skip


def test_ids_stay_text(run):
    rows = list(csv.DictReader(io.StringIO(run("--format", "csv").out)))
    assert (rows[0]["part"], rows[-1]["part"]) == ("007", r"'=1+1\x1b[2J\n")
    assert run("--format", "table").out.endswith(r"=1+1\x1b[2J\n" + "\n")


@pytest.mark.parametrize("flags", ["--since noon", "--since 1h --until 2h"])
def test_a_bad_flag_is_named(run, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        run(*flags.split())
    assert flags.split()[0] in capsys.readouterr().err


def test_a_report_is_written_instead_of_a_list(run, tmp_path):
    assert not run("--verdict", "refused", "--report", str(tmp_path / "shift.html")).out
    assert "1 damaged_image" in (tmp_path / "shift.html").read_text()


def test_a_missing_record_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot read .*absent: No such file"):
        main(["decisions", str(tmp_path / "absent")])


def test_a_damaged_file_is_named_and_hides_no_other(run, tmp_path, capsys):
    (tmp_path / "2020-01-02" / "damaged.sqlite").write_bytes(b"x" * 9000)
    with pytest.raises(SystemExit, match="3"):
        run("--part", "007")
    out, err = capsys.readouterr()
    assert (json.loads(out)["label"], "damaged.sqlite" in err) == ("ok", True)


def test_a_folder_that_is_no_record_and_one_good_class_for_two_products_are_refused(run, tmp_path):
    with pytest.raises(SystemExit, match="is no record"):
        main(["decisions", str(tmp_path.parent)])
    with closing(RecordWriter(tmp_path)) as writer:
        writer.write([Decision(CLASSIFIER._replace(name="other"), label="fine", defer=False)])
    with pytest.raises(SystemExit, match="Add --model"):
        run("--good", "ok")
