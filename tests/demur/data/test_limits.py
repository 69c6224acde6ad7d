"""Inputs past a limit end each command in one line, before they cost time or memory."""

import io
import os
import zipfile

import numpy as np
import pytest

from demur.cli import main
from demur.data import table_files
from tests.conftest import SHIPPED
from tests.demur.data.test_sources import lay_out


def huge_npz(folder):
    header = io.BytesIO()
    declared = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 320, 320, 3)}
    np.lib.format.write_array_header_1_0(header, declared)
    with zipfile.ZipFile(folder / "d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    return folder / "d.npz"


def corrupt_npz(folder):
    np.savez_compressed(folder / "d.npz", x=np.arange(99_999).reshape(-1, 3, 3), y=[0])
    content = bytearray((folder / "d.npz").read_bytes())
    content[200:900] = bytes(700)
    (folder / "d.npz").write_bytes(content)
    return folder / "d.npz"


def long_table(folder):
    (folder / "d.csv").write_text("a,b\n" * (table_files.MAX_IMAGES + 1))
    return folder / "d.csv"


def pipe(name):
    def make(folder):
        os.mkfifo(folder / name)
        return folder / name

    return make


def folders_that_link_to_each_other(folder):
    lay_out(folder, *(f"{name}/1.png" for name in "abcdefghij"))
    for one, other in ((one, other) for one in "abcdefghij" for other in "abcdefghij"):
        (folder / one / other).symlink_to(folder / other)
    return folder


@pytest.mark.parametrize("command", ["fit", "evaluate", "calibrate"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (huge_npz, "declares 286.1 GiB"),
        (corrupt_npz, "Cannot read .* as a .npz"),
        (long_table, "more than 2,000,000 rows"),
        (pipe("d.csv"), "a pipe"),
        (pipe("d.npz"), "a pipe"),
        (folders_that_link_to_each_other, "form loops"),
    ],
)
def test_the_refusal_is_one_line(command, make, message, tmp_path, tmp_path_factory):
    words = [command, *[str(SHIPPED)] * (command != "fit"), "--data", str(make(tmp_path))]
    out = [
        "--json" if command == "evaluate" else "--out",
        str(tmp_path_factory.mktemp("out") / "b"),
    ]
    with pytest.raises(SystemExit, match=message) as stop:
        main([*words, *out])
    assert "\n" not in stop.value.code


def test_a_link_to_itself_is_refused(tmp_path, capsys):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(SystemExit):
        main(["fit", "--data", str(tmp_path / "loop")])
    assert "a loop of links" in capsys.readouterr().err


def test_a_film_among_the_images_is_skipped_unread(load, tmp_path, capsys):
    lay_out(tmp_path, "a/1.png", "b/2.png", "b/film.png")
    os.truncate(tmp_path / "b" / "film.png", 1_500_000_000)
    os.mkfifo(tmp_path / "a" / "pipe.png")
    assert len(load(tmp_path).train) == 2
    assert "film.png: The file has more than 268,435,456 bytes" in capsys.readouterr().err
