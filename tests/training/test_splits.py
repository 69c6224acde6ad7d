from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from demur.data.captures import capture_origin
from demur.data.samples import Dataset, Sample, flatten, natural_order
from demur.errors import DataError
from demur.training.splits import split


@pytest.fixture
def _many(monkeypatch):
    """So that a hundred images count as more than a few."""
    monkeypatch.setattr("demur.training.splits.FEW", 100)


def samples(count, tag="", label=lambda i: str(i % 2), group=lambda i: None):
    keys = [f"{tag}{i}".encode() for i in range(count)]
    return [
        Sample(None, label(i), key, frozenset({key, group(i)} - {None}))
        for i, key in enumerate(keys)
    ]


def parts(splits):
    return [splits.train, splits.validation, splits.calibration, splits.test]


@pytest.mark.usefixtures("_many")
def test_undivided_data_is_split_four_ways_with_nothing_shared_or_lost():
    data = samples(1000)
    four = parts(split(Dataset("d", data), "unseen", 0))
    assert list(map(len, four)) == [480, 160, 160, 200]
    assert {sample for part in four for sample in part} == set(data)


def test_the_seed_decides_the_split():
    dataset = Dataset("d", samples(1000))
    assert split(dataset, "unseen", 1) == split(dataset, "unseen", 1) != split(dataset, "unseen", 2)


@pytest.mark.usefixtures("_many")
def test_a_rare_class_has_its_share_of_every_part():
    dataset = Dataset("d", samples(1000, label=lambda i: "rare" if i < 50 else "common"))
    for part in parts(split(dataset, "unseen", 0)):
        assert Counter(s.label for s in part)["rare"] == pytest.approx(0.05 * len(part), abs=1)


def test_the_users_test_part_stays_whole_for_a_backbone_trained_here():
    dataset = Dataset("d", samples(1000), test=samples(200, "t"))
    assert set(split(dataset, "trained_here", 0).test) == set(dataset.test)


@pytest.mark.parametrize("held_out", ["validation", "test"])
@pytest.mark.usefixtures("_many")
def test_a_given_model_is_never_calibrated_on_train(held_out):
    dataset = Dataset("d", samples(1000), **{held_out: samples(400, "h")})
    splits = split(dataset, "probably_seen", 0)
    assert set(splits.train) == set(dataset.train)
    assert all(parts(splits))


@pytest.mark.parametrize("exposure", ["probably_seen", "trained_here"])
@pytest.mark.usefixtures("_many")
def test_a_short_val_is_topped_up(exposure):
    splits = split(Dataset("d", samples(400), samples(10, "v"), samples(300, "t")), exposure, 0)
    assert len(splits.calibration) > 70
    assert sum(sample.digest.startswith(b"v") for sample in splits.calibration) in (4, 5, 6)
    assert all(s.digest[:1] in b"vt" for s in splits.calibration) == (exposure == "probably_seen")


@pytest.mark.usefixtures("_many")
def test_shots_of_one_object_stay_together_and_calibrate_once():
    splits = split(Dataset("d", samples(2000, group=lambda i: f"part{i // 4}")), "unseen", 0)
    groups = [{int(sample.digest) // 4 for sample in part} for part in parts(splits)]
    assert sum(map(len, groups)) == 500
    assert len(splits.calibration) == len(groups[2])


def test_a_copy_of_a_training_image_leaves_the_test_part():
    train = samples(1000)
    copy = replace(train[0], digest=b"saved in another format")
    splits = split(Dataset("d", train, test=[copy, *samples(400, "t")]), "probably_seen", 0)
    assert copy in splits.train


def test_few_labels_all_serve_in_folds_that_no_group_straddles():
    data = samples(3000, group=lambda i: f"part{i // 6}", label=lambda i: str(i // 6 % 2))
    splits = split(Dataset("d", data), "unseen", 0)
    assert (splits.method, splits.sizes()) == ("cross-fit", {"cross-fitted": 3000})
    groups = [{int(sample.digest) // 6 for sample in flatten(fold)} for fold in splits.folds]
    assert list(map(len, groups)) == [100] * 5
    assert len(splits.held_out) == 500
    assert Counter(sample.label for sample in splits.cross_fitted[:300]) == pytest.approx(
        {"0": 150, "1": 150}, abs=30
    )


def test_a_given_model_is_cross_fitted_on_what_it_has_not_seen():
    dataset = Dataset("d", samples(1000), samples(400, "v"))
    splits = split(dataset, "probably_seen", 0)
    assert (set(splits.train), set(splits.cross_fitted)) == (
        set(dataset.train),
        set(dataset.validation),
    )


def test_the_order_of_the_files_does_not_move_the_split():
    data = samples(200)
    assert split(Dataset("d", data), "unseen", 0) == split(Dataset("d", data[::-1]), "unseen", 0)


def test_a_handful_of_images_is_refused():
    with pytest.raises(DataError, match="5 distinct images"):
        split(Dataset("d", samples(5)), "unseen", 0)


def test_numbers_in_class_names_sort_as_numbers():
    assert natural_order(["10", "2", "b", "a10", "a9"]) == ["2", "10", "a9", "a10", "b"]


@pytest.mark.usefixtures("_many")
def test_deferred_captures_only_train_unless_the_audit_drew_them_too():
    def captured(sample, purpose):
        return replace(sample, origin=capture_origin(Path(f"x.{purpose} (2).jpg")))

    audit = [captured(sample, "audit") for sample in samples(500)]
    hard = [captured(sample, "deferred") for sample in samples(500, "hard")]
    twins = [captured(sample, "deferred") for sample in audit]
    splits = split(Dataset("d", audit + hard + twins), "unseen", 0)
    assert set(hard) <= set(splits.train)
    assert len(splits.calibration) == 80
