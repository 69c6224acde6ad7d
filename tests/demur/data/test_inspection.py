import pytest

from demur.data.samples import group_shots
from demur.data.sources import load_dataset
from demur.errors import DataError
from demur.training.options import FitOptions
from tests.harness.files import picture


@pytest.fixture
def read(tmp_path, cache):
    def read(*names, **options):
        for seed, name in enumerate(names):
            (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
            picture((16, 16), seed).save(path)
        return load_dataset(FitOptions(data=str(tmp_path / "photos"), **options), cache)

    return read


@pytest.mark.parametrize(
    ("names", "stated", "good", "classes"),
    [
        (["1.png", "2.png"], None, "good", ["good"]),
        (["1.png"], "OK", "OK", ["OK"]),
        (["caps/1.png"], None, "caps", ["caps"]),
        (["no_defects/1.png"], None, "no_defects", ["no_defects"]),
        (["train/good/1.png", "test/good/2.png", "test/cut/3.png"], None, "good", ["cut", "good"]),
        (["Good/1.png", "good/2.png", "foreign/3.png"], "GOOD", "GOOD", ["GOOD", "defect"]),
        (["good/1.png", "cut/2.png"], None, None, ["cut", "good"]),
    ],
)
def test_the_good_class(read, names, stated, good, classes):
    dataset = read(*names, good=stated)
    assert (dataset.good, dataset.classes) == (good, classes)


@pytest.mark.parametrize(
    ("names", "stated", "message"),
    [
        (["defects/1.png"], None, "If they are good, give --good defects"),
        (["scratches_2024/1.png"], None, "If they are good"),
        (["good/1.boxes.deferred.png"], None, "have boxes drawn on them"),
        (["1.png", "2.png", "scratch/3.png"], None, "beside one class folder"),
        (["train/1.png", "test/2.png"], None, "some may be defective"),
        (["1.deferred.png"], None, "some may be defective"),
        (["good/1.png", "ok/2.png"], "good", "'ok' in photos would be taught as a kind of defect"),
        (["caps/1.png", "Caps./2.png"], "caps", "would be taught as a kind of defect"),
        (["a/1.png", "b/2.png"], "good", "has no class 'good'"),
    ],
)
def test_what_might_teach_a_defect_as_good_or_the_reverse_is_refused(read, names, stated, message):
    with pytest.raises(DataError, match=message):
        read(*names, good=stated)


def test_a_parts_defective_face_counts_apart_from_its_good_ones(read):
    names = "good/p1-a.png", "good/p1-b.png", "cut/p1-c.png", "cut/p1-d.png"
    objects, _, _ = group_shots(read(*names, good="good", group_pattern=r"p\d"))
    assert sorted([each.label for each in shots] for shots in objects) == [
        ["cut"] * 2,
        ["good"] * 2,
    ]
