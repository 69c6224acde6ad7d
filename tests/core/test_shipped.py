import shutil
from pathlib import Path

from service.core.shipped import locate, shipped_bundles
from tests.conftest import SHIPPED


def test_a_name_finds_the_shipped_bundle_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mnist").mkdir()  # Somebody's images.
    assert locate(Path("mnist")) == SHIPPED
    assert locate(Path("models/mnist")) == Path("models/mnist")


def test_a_bundle_of_that_name_here_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SHIPPED, "mnist")
    assert locate(Path("mnist")) == Path("mnist")


def test_a_checkout_ships_only_what_git_does_not_ignore(tmp_path):
    for name in ("digits", "mine"):
        (tmp_path / "models" / name).mkdir(parents=True)
    (tmp_path / ".gitignore").write_text("/models/*\n!/models/digits/\n!/models/absent/\n")
    assert shipped_bundles(tmp_path / "service") == {"digits": tmp_path / "models" / "digits"}


def test_a_wheel_ships_what_it_holds(tmp_path):
    (folder := tmp_path / "service" / "models" / "digits").mkdir(parents=True)
    assert shipped_bundles(tmp_path / "service") == {"digits": folder}
