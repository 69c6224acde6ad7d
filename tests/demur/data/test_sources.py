import unicodedata

import numpy as np
import pytest
from PIL import Image

from demur.data import files
from demur.data.samples import group_shots
from demur.errors import DataError


def picture(seed, size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def lay_out(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(root / name, "PNG")
    return root


def listed(samples):
    return [(sample.source.name, sample.label) for sample in samples]


def objects(dataset):
    return sorted(
        sorted(s.source.name for s in shots) for part in group_shots(dataset) for shots in part
    )


def test_clutter_is_neither_a_class_nor_an_image(load, tmp_path, capsys):
    lay_out(
        tmp_path, "cat/a.JPG", "cat/more/b", "dog/c.png", "cat/._a.JPG", "cat/Thumbs.db",
        "cat/.DS_Store", "cat/a.json", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png",
        ".ipynb_checkpoints/x.png", "README.md",
    )  # fmt: skip
    assert listed(load(tmp_path).train) == [("a.JPG", "cat"), ("b", "cat"), ("c.png", "dog")]
    assert "Warning" not in capsys.readouterr().err


def test_classes_are_matched_by_name_across_parts(load, tmp_path):
    decomposed = unicodedata.normalize("NFD", "élan")
    lay_out(
        tmp_path / "zip",
        "Training_set/ant/1.png",
        "Training_set/élan/2.png",
        f"valid/{decomposed}/3.png",
        "test/élan/4.png",
    )
    dataset = load(tmp_path)
    assert dataset.classes == ["ant", "élan"]
    assert listed(dataset.validation + dataset.test) == [("3.png", "élan"), ("4.png", "élan")]


def test_a_class_may_be_called_train(load, tmp_path):
    assert load(lay_out(tmp_path, "train/1.png", "bus/2.png")).classes == ["bus", "train"]


def test_unreadable_files_are_skipped_and_all_listed(load, cache, tmp_path, capsys):
    lay_out(tmp_path, "a/good.png", "b/good.png")
    for number in range(12):
        (tmp_path / "a" / f"[red]{number}.png").write_bytes(
            (tmp_path / "b/good.png").read_bytes()[:200]
        )
    assert len(load(tmp_path).train) == 2
    assert "[red]0.png: The image is damaged" in capsys.readouterr().err
    [listing] = cache.folder.glob("skipped-*.txt")
    assert len(listing.read_text().splitlines()) == 12


def test_a_second_reading_decodes_only_what_changed(load, tmp_path, monkeypatch):
    load(lay_out(tmp_path, "a/1.png", "a/2.png", "b/3.png"))
    (tmp_path / "a/1.png").rename(tmp_path / "b/moved.png")
    picture(99).save(tmp_path / "a/2.png")
    decoded, appearance = [], files._hash_and_sketch
    monkeypatch.setattr(
        files, "_hash_and_sketch", lambda p, rule: decoded.append(p.name) or appearance(p, rule)
    )
    load(tmp_path)
    assert decoded == ["2.png"]


def test_copies_in_another_format_size_or_quality_are_one_object(load, tmp_path):
    lay_out(tmp_path, "train/a/0.png", "train/a/1.png", "train/b/2.png", "test/a/3.png")
    picture(0).save(tmp_path / "train/b/0-relabelled.bmp")
    picture(1, (200, 150)).save(tmp_path / "test/a/1-large.jpg", quality=70)
    assert objects(load(tmp_path)) == [
        ["0-relabelled.bmp", "0.png"], ["1-large.jpg", "1.png"], ["2.png"], ["3.png"],
    ]  # fmt: skip


def test_a_fixed_cameras_frames_are_not_copies(load, tmp_path):
    lay_out(tmp_path, "ok/first.png", "defect/first.png")
    for number in range(20):
        noise = np.random.default_rng(number).normal(0, 4, (48, 64, 3))
        frame = (np.asarray(picture(50)) + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(frame).save(tmp_path / "ok" / f"{number}.png")
    assert len(objects(load(tmp_path))) == 22


def test_a_pattern_groups_shots_of_one_object(load, tmp_path):
    lay_out(tmp_path, "a/p1_top.png", "a/p1_side.png", "b/p2_top.png")
    assert objects(load(tmp_path, group_pattern=r"(p\d+)_")) == [
        ["p1_side.png", "p1_top.png"],
        ["p2_top.png"],
    ]
    with pytest.raises(DataError, match="matches no file name"):
        load(tmp_path, group_pattern="patient")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/1.png", "test/2.png"], "no labels"),
        (
            ["train/cat/1.png", "train/dog/2.png", "test/Cat/3.png"],
            "both the classes 'Cat' and 'cat'",
        ),
    ],
)
def test_a_wrong_layout_is_explained(load, tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        load(lay_out(tmp_path, *names))


def test_linked_subfolders_are_read_once_and_a_circle_ends(load, tmp_path):
    for number, place in enumerate(["data/a/1.png", "data/b/2.png", "elsewhere/3.png"]):
        (tmp_path / place).parent.mkdir(parents=True)
        picture(number).save(tmp_path / place)
    (tmp_path / "data/a/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/b/up").symlink_to(tmp_path / "data")
    found = {sample.source.name: sample.label for sample in load(tmp_path / "data").samples}
    assert found == {"1.png": "a", "2.png": "b", "3.png": "a"}
