import shutil

import pytest

from demur.cli import main
from demur.inference.predictor import Predictor
from demur.service import check as speed
from demur.service.check import CheckOptions, alternation, trial_pixels
from tests.conftest import ROOT


@pytest.fixture
def check(monkeypatch, capsys):
    """Gives the exit status and each line by its test's name. `seconds` stand in for the clock."""

    def check(*flags, seconds=(1, 1)):
        def race(*rivals, **_):
            for rival in rivals:
                rival()
            return seconds

        monkeypatch.setattr(speed, "_median_seconds", race)
        status = 0
        try:
            main(["check", *map(str, flags)])
        except SystemExit as stop:
            status = stop.code
        return status, {line[5:18].strip(): line for line in capsys.readouterr().out.splitlines()}

    return check


def failed(lines):
    return [name for name, line in lines.items() if line.startswith("FAIL")]


def test_the_cpu_passes_on_a_folder_of_images(check, tmp_path):
    for name in ("seven.png", "house.png", "draw.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    status, lines = check("--device", "cpu", "--images", tmp_path)
    assert (status, len(lines)) == (0, 7)
    assert "batches of 1, 4, 16, 32" in lines["Start"]
    assert "0 of 2 decisions differ" in lines["Agreement"]


def test_a_node_on_the_cpu_and_slow_switching_fail(check, gpu):
    gpu.fault = lambda *_: "stray"
    status, lines = check(seconds=(1, 15))
    assert (status, failed(lines)) == (3, ["Placement", "Switching"])
    assert "1 Det" in lines["CUDA graphs"]


@pytest.mark.parametrize(("light", "verdict"), [(0, "FAIL"), (10**9, "note")])
def test_low_throughput_fails_only_a_heavy_model(bundle, predictor, monkeypatch, light, verdict):
    monkeypatch.setattr(speed, "LIGHT_GRAPH", light)
    monkeypatch.setattr(speed, "_median_seconds", lambda *_, **__: (2, 1))
    finding = speed.throughput(predictor, bundle.graph, trial_pixels(bundle, None), 1)
    assert finding.verdict == verdict
    assert "128 images a second, 50% of" in finding.detail


def test_answers_that_depend_on_the_batch_fail(bundle, monkeypatch):
    predictor = Predictor(bundle, device="cpu")
    run = predictor.run
    monkeypatch.setattr(
        predictor, "run", lambda batch: run(batch[::-1] if len(batch) == 7 else batch)
    )
    assert alternation(predictor, trial_pixels(bundle, None)).verdict == "FAIL"


def test_rivals_take_turns():
    turns = []
    speed._median_seconds(lambda: turns.append("a"), lambda: turns.append("b"), seconds=0)
    assert "".join(turns) == "ababab"


def test_a_folder_with_no_images_is_one_line(check, tmp_path):
    status, _ = check("--images", tmp_path / "missing")
    assert status.startswith("demur check: --images: ")


def test_the_served_bundle_is_the_default(monkeypatch):
    monkeypatch.setenv("DEMUR_MODEL", "cifar10")
    assert CheckOptions().model.name == "cifar10"
