"""The wheel, built from the sdist and unpacked beside a user's own `training` and `service`."""

import os
import socket
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import Distribution, distribution

import numpy as np
import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from PIL import Image

from tests.conftest import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    [sdist] = SdistBuilder(str(ROOT)).build(directory=str(folder))
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    [source] = (folder / "source").iterdir()
    [wheel] = WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "packages")
    return folder / "packages"


def python(site, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def test_the_wheel_holds_demur_and_two_shims(site):
    assert {path.name for path in site.iterdir() if not path.suffix} == {"demur", "training"}
    assert {path.name for path in site.glob("training/*.*")} == {"fit.py", "evaluate.py"}
    shipped = {path.name for path in (site / "demur/models").iterdir()}
    assert shipped == {path.name for path in (ROOT / "demur/models").iterdir()} >= {"mnist"}
    source = [
        *ROOT.glob("demur/*.*"),
        *ROOT.glob("demur/*/*.py"),
        *ROOT.glob("service/**/*.*"),
        *ROOT.glob("training/**/*.*"),
    ]
    names = {str(p.relative_to(ROOT)).removeprefix("demur/") for p in source if p.suffix != ".pyc"}
    assert not {name for name in names if not (site / "demur" / name).exists()}


def test_a_users_own_training_and_service_stay_theirs(site, tmp_path):
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "__init__.py").write_text("OWNER = 'user'")
    (tmp_path / "service.py").write_text("OWNER = 'user'")
    script = f"""
import demur, demur.training.options, service, training
answer = demur.load("mnist", device="cpu").predict({str(ROOT / "examples/seven.png")!r})
print(demur.__file__.startswith({str(site)!r}), answer.label, service.OWNER, training.OWNER)
"""
    assert python(site, tmp_path, "-c", script).split() == ["True", "7", "user", "user"]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "installed"), [("fit", True), ("evaluate", False)])
def test_python_m_training_runs_in_an_install_and_in_a_checkout(site, tmp_path, command, installed):
    folder = tmp_path if installed else ROOT
    usage = python(site, folder, "-m", f"training.{command}", "--help")
    assert usage.startswith(f"usage: demur {command}")


def requirements_of(package, extras=()):
    """The installed distributions that it needs, however indirectly."""
    for needed in map(Requirement, package.requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield (found := distribution(needed.name))
            yield from requirements_of(found, needed.extras)


BASE_COMMANDS = """
import importlib.util, json, subprocess, sys, time, urllib.request
assert not any(map(importlib.util.find_spec, ["torch", "matplotlib", "sklearn", "jinja2"]))
command = [sys.executable, "-S", "-m", "demur"]

def run(line, statuses=(0,)):
    assert subprocess.run([*command, *line.split()]).returncode in statuses, line

flags = f"--port {sys.argv[1]} --workers 1 --capture captured --audit-rate 1 --review-key k"
with subprocess.Popen([*command, "serve", *flags.split()]) as server:
    for _ in range(600):
        try:
            url, image = f"http://127.0.0.1:{sys.argv[1]}/predict", open("photos/0.png", "rb")
            capture_id = json.load(urllib.request.urlopen(url, image.read()))["capture_id"]
            break
        except OSError:
            time.sleep(0.1)
    server.terminate()
json.dump([{"image": capture_id, "label": "7"}], open("export.json", "w"))
run("predict photos --record record")
run("decisions record --report shift.html --captures captured")
run("export-queue captured --model mnist --queue audit --out batch")
run("import-labels captured export.json --model mnist")
run("calibrate mnist --data labels.csv --out new --max-error auto --ood-rate auto")
run("compare mnist new --data labels.csv --json comparison.json", (3,))
run("check --device cpu --seconds 0.1", (0, 3))  # Its timings may fail.
"""


@pytest.mark.slow
def test_the_base_package_alone_runs_every_command_that_the_manual_offers(site, digits, tmp_path):
    [own] = Distribution.discover(path=[str(site)])
    (libraries := tmp_path / "libraries").mkdir()
    for package in {each.name: each for each in requirements_of(own)}.values():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (libraries / top).symlink_to(package.locate_file(top))
    (tmp_path / "photos").mkdir()
    for number, image in enumerate(np.roll(digits[0][:80], 1, axis=1)):
        Image.fromarray(image).save(tmp_path / "photos" / f"{number}.png")
    rows = (f"photos/{number}.png,{label}\n" for number, label in enumerate(digits[1][:80]))
    (tmp_path / "labels.csv").write_text("".join(["path,label\n", *rows]))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    python(f"{site}{os.pathsep}{libraries}", tmp_path, "-S", "-c", BASE_COMMANDS, str(port))
    assert "promises less" in (tmp_path / "comparison.json").read_text()
