"""The head's fit, on made-up features in place of a backbone's."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx import ModelProto

from demur.data.arrays import array_samples
from demur.data.samples import Dataset
from demur.training.backbones.backbone import Features
from demur.training.module.fitting import fit_head
from demur.training.module.head import UncertaintyHead, outputs_of
from demur.training.module.multi_output import Recipe
from demur.training.splits import Splits, split

QUICK = Recipe(3, 8, min_steps=20, max_epochs=6)


class Extract:
    """The features give the class away, and the logits say nothing."""

    def __init__(self):
        self.asked = set()

    def __call__(self, samples, kind=""):
        self.asked |= {getattr(sample, "original", sample) for sample in samples}
        labels = torch.tensor([int(sample.label) for sample in samples], dtype=torch.long)
        noise = np.array([np.random.default_rng(list(s.digest)).normal(size=12) for s in samples])
        features, logits, early = (
            torch.tensor(noise).float().reshape(-1, 12).split([6, 3, 3], dim=1)
        )
        return Features(features + 4 * torch.eye(6)[labels], logits, early.exp(), labels)


@pytest.fixture
def splits():
    pixels = np.random.default_rng(0).integers(0, 256, (240, 4, 4), np.uint8)
    samples = array_samples(pixels, "01" * 120)
    return Splits(samples[:120], samples[120:200], samples[200:220], samples[220:])


def fitted(splits, recipes, extract=None, relabel=False):
    backbone = SimpleNamespace(
        classes=list("012"),
        needs_last_layer=relabel,
        added_classes=(),
        penultimate=None,
        graph=ModelProto(),
        asked_device="cpu",
    )
    return fit_head(backbone, extract or Extract(), splits, recipes, seed=0)


def test_the_best_recipe_is_chosen_on_training_and_validation_images_alone(splits):
    extract, untrained = Extract(), replace(QUICK, heads=2, max_epochs=0)
    assert fitted(splits, [untrained, QUICK, untrained], extract).recipe == QUICK
    assert extract.asked == {*splits.train, *splits.validation}


def test_a_class_with_no_training_image_leaves_the_others_calibrated(splits):
    stray = replace(splits.test[0], label="2")
    with_stray = replace(splits, validation=[*splits.validation, stray])
    rows, more = (fitted(each, [QUICK], relabel=True).validation for each in (splits, with_stray))
    np.testing.assert_allclose(more.confidence[:-1], rows.confidence, atol=1e-5)
    assert more.wrong[-1]


@pytest.fixture(scope="module")
def cross_fit():
    pixels = np.random.default_rng(0).integers(0, 256, (300, 4, 4), np.uint8)
    samples = array_samples(pixels, "012" * 100)
    splits = split(Dataset("", samples[:200]), "unseen", 0)
    head = fitted(splits, [replace(QUICK, early_stopping=False)], relabel=True)
    alone = [UncertaintyHead([fold], head.head.calibrator) for fold in head.head.folds]
    return SimpleNamespace(splits=splits, fitted=head, alone=alone, new=Extract()(samples[200:]))


def test_the_mean_of_the_folds_is_served_and_still_decomposes(cross_fit):
    served = outputs_of(cross_fit.fitted.head, *cross_fit.new.taps)
    each = [outputs_of(fold, *cross_fit.new.taps) for fold in cross_fit.alone]
    for name in ("probabilities", "ood_score", "ood_components", "member_weights"):
        mean = np.mean([getattr(outputs, name) for outputs in each], axis=0)
        np.testing.assert_allclose(getattr(served, name), mean, atol=1e-5)
    mixed = np.einsum("nm,nmk->nk", served.member_weights, served.member_probabilities)
    np.testing.assert_allclose(served.probabilities, mixed, atol=1e-5)
    np.testing.assert_allclose(served.total, served.mean_entropy + served.mean_kl, atol=1e-5)


def test_each_image_calibrates_by_the_one_fold_that_never_saw_it(cross_fit):
    first = Extract()([shots[0] for shots in cross_fit.splits.folds[0]])
    expected = outputs_of(cross_fit.alone[0], *first.taps).ood_score
    np.testing.assert_allclose(cross_fit.fitted.validation.ood_score[:40], expected, atol=1e-4)
    nearest = [fold.scorers.components(first)[:, 3] for fold in cross_fit.fitted.head.folds]
    assert nearest[0].min() > 1e-4 > torch.stack(nearest[1:]).max()


def test_members_disagree_off_the_data_and_not_between_two_classes(cross_fit):
    features, logits, early = cross_fit.new.taps
    unknown = outputs_of(cross_fit.fitted.head, features + 8 * torch.eye(6)[5], logits, early)
    between = outputs_of(cross_fit.fitted.head, (features + features.roll(1, 0)) / 2, logits, early)
    assert np.median(unknown.mean_kl) > 5 * np.median(between.mean_kl)


def test_corrupted_copies_can_be_turned_off(splits):
    class OfIntactImages(Extract):
        def __call__(self, samples, kind=""):
            assert not (samples and kind == "corrupted")
            return super().__call__(samples, kind)

    head = fitted(splits, [replace(QUICK, corrupted_copies=False)], OfIntactImages(), relabel=True)
    assert head.validation.wrong.mean() < 0.05
