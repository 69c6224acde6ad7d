"""The wheel, built from the sdist and unpacked beside a user's own `training` and `service`."""

import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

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
    source = [*ROOT.glob("demur/*.*"), *ROOT.glob("service/**/*.*"), *ROOT.glob("training/**/*.*")]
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
