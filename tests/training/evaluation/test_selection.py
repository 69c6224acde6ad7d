from dataclasses import replace

import pytest
from PIL import Image

from demur.data.arrays import array_samples
from demur.data.options import DataOptions
from demur.data.samples import Dataset
from demur.data.seen import SeenImages
from demur.data.sources import read_dataset
from demur.errors import DataError
from demur.training.evaluation.selection import select
from demur.training.splits import split

CLASSES = list("0123456789")


@pytest.fixture(scope="module")
def samples(digits):
    return array_samples(digits[0][:700], digits[1][:700].astype(str).tolist())


@pytest.fixture
def from_files(tmp_path):
    def from_files(samples, name="{}.png".format, **options):
        for number, sample in enumerate(samples):
            (folder := tmp_path / "images" / sample.label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(sample.source).save(folder / name(number))
        data = DataOptions(data=str(tmp_path / "images"), **options)
        return read_dataset(data)

    return from_files


@pytest.fixture(autouse=True)
def _with_a_test_split(monkeypatch):
    monkeypatch.setattr("demur.training.splits.FEW", 0)


def digests(samples):
    return sorted(sample.digest for sample in samples)


def fit_on(dataset, exposure="probably_seen"):
    test = split(dataset, exposure, seed=3).test
    return test, SeenImages.of(dataset, test)


@pytest.mark.parametrize("exposure", ["trained_here", "probably_seen"])
@pytest.mark.parametrize("ends", [(700, 700), (300, 300), (400, 700), (300, 400)])
def test_the_data_of_a_fit_gives_that_fits_test_split(samples, ends, exposure):
    dataset = Dataset("digits", samples[: ends[0]], samples[slice(*ends)], samples[ends[1] :])
    test, seen = fit_on(dataset, exposure)
    selection = select(dataset, CLASSES, seen)
    assert digests(selection.samples) == digests(test)


def test_used_images_are_known_in_another_format_and_layout(samples, from_files):
    test, seen = fit_on(Dataset("digits", samples[:300], test=samples[300:600]))
    selection = select(from_files(samples[300:]), CLASSES, seen)
    chosen = {300 + int(sample.source.stem) for sample in selection.samples}
    assert chosen == {*map(samples.index, test), *range(600, 700)}
    assert [sentence.split(" that")[0] for sentence in selection.explanation[1:]] == [
        "Scored: 100",
        "Left out: 150",
    ]
    assert not selection.doubts


def test_a_train_part_that_the_fit_never_met_is_left_out(samples):
    test, seen = fit_on(Dataset("test only", samples[300:]))
    whole = Dataset("digits", samples[:300], test=samples[300:])
    assert digests(select(whole, CLASSES, seen).samples) == digests(test)


def test_an_object_counts_once_and_not_at_all_if_a_shot_was_used(samples, from_files):
    dataset = from_files(samples[:30], lambda n: f"{n // 3}-{n}.png", group_pattern=r"^\d+")
    selection = select(dataset, CLASSES, SeenImages.of(Dataset("one", samples[:1]), []))
    assert sorted(sample.source.name[0] for sample in selection.samples) == list("123456789")


def test_deferred_captures_and_a_foreign_folder_are_kept_apart(samples, from_files):
    marked = [replace(sample, label="Foreign") for sample in samples[20:25]]
    dataset = from_files(
        samples[:20] + marked, lambda n: f"{n}.{'deferred' if n < 4 else 'audit'}.png"
    )
    selection = select(dataset, CLASSES, SeenImages())
    assert (len(selection.samples), len(selection.foreign)) == (16, 5)
    assert "has no seen.npz" in selection.doubts[0]


def test_data_that_was_all_used_is_refused(samples):
    dataset = Dataset("digits", samples[:50])
    with pytest.raises(DataError, match=r"can fairly be scored\. Left out: 50 that served"):
        select(dataset, CLASSES, SeenImages.of(dataset, []))
