"""The head's fit, on made-up features in place of a backbone's."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from demur.training.backbones.backbone import Features
from demur.training.data.arrays import array_samples
from demur.training.data.splits import Splits
from demur.training.module.fitting import fit_head
from demur.training.module.multi_output import Recipe

QUICK = Recipe(3, 8, min_steps=20, max_epochs=6)


class Extract:
    """The features give the class away, and the logits say nothing."""

    def __init__(self):
        self.asked = set()

    def __call__(self, samples, kind=""):
        self.asked |= {getattr(sample, "original", sample) for sample in samples}
        labels = torch.tensor([int(sample.label) for sample in samples])
        noise = np.array([np.random.default_rng(list(s.digest)).normal(size=12) for s in samples])
        features, logits, early = torch.tensor(noise).float().split([6, 3, 3], dim=1)
        return Features(features + 4 * torch.eye(6)[labels], logits, early.exp(), labels)


@pytest.fixture
def splits():
    pixels = np.random.default_rng(0).integers(0, 256, (240, 4, 4), np.uint8)
    samples = array_samples(pixels, "01" * 120)
    return Splits(samples[:120], samples[120:200], samples[200:220], samples[220:])


def fitted(splits, recipes, extract=None, relabel=False):
    backbone = SimpleNamespace(classes=list("012"), needs_last_layer=relabel)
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
