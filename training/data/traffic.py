"""Images from the user's own traffic, fit to calibrate on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from service.core.arrays import Integers
from service.core.calibration import UNLABELLED
from training.cache import Cache
from training.data.samples import NO_LABEL, Dataset, Sample, label_indices
from training.data.sources import DataOptions, read_dataset
from training.data.splits import group_shots
from training.errors import DataError
from training.progress import say

FOREIGN = "foreign"  # The folder for images of none of the model's classes.
MIN_IMAGES = 20


@dataclass(frozen=True)
class Traffic:
    name: str
    familiar: list[Sample]  # One for each object, in random order.
    labels: Integers
    foreign: list[Sample]

    @property
    def labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).all())


def load_traffic(options: DataOptions, classes: Sequence[str], seed: int, cache: Cache) -> Traffic:
    dataset = read_dataset(options, cache, keep_loose=True)
    _refuse_deferred(dataset)
    train, validation, test = group_shots(dataset)
    objects = validation + test or train
    if train and objects is not train:
        say("Leaving out the train part, which the model has probably seen.")
    random = np.random.default_rng(seed)
    samples = [
        objects[i][random.integers(len(objects[i]))] for i in random.permutation(len(objects))
    ]
    if repeats := sum(map(len, objects)) - len(samples):
        say(f"Leaving out {repeats:,} copies or further shots: each object counts once.")

    foreign = [s for s in samples if s.label.lower() == FOREIGN and s.label not in classes]
    familiar = [s for s in samples if s.label.lower() != FOREIGN or s.label in classes]
    if len(familiar) < MIN_IMAGES:
        raise DataError(
            f"{dataset.name} has {len(familiar)} distinct images to calibrate on. It needs at "
            f"least {MIN_IMAGES}, and several hundred for useful promises."
        )
    return Traffic(dataset.name, familiar, _labels(familiar, classes), foreign)


def _refuse_deferred(dataset: Dataset) -> None:
    if deferred := [sample.source for sample in dataset.samples if sample.was_deferred]:
        raise DataError(
            f"{len(deferred):,} of these images were captured because they were deferred, such as "
            f"{deferred[0]}. They are the hard cases, so thresholds set on them would certify "
            "nothing about your traffic. Calibrate on the audit sample alone, and train on these."
        )


def _labels(samples: Sequence[Sample], classes: Sequence[str]) -> Integers:
    names = {sample.label for sample in samples}
    if names == {NO_LABEL}:
        return np.full(len(samples), UNLABELLED)
    if NO_LABEL in names:
        loose = sum(sample.label == NO_LABEL for sample in samples)
        raise DataError(
            f"{loose:,} of the {len(samples):,} images are in no class folder. Sort all of them or "
            "none: people leave out the hard ones, and no promise holds without those."
        )
    if unknown := sorted(names - set(classes)):
        raise DataError(
            f"The model has no class {unknown[:5]}; it has {list(classes[:20])}. Images of none of "
            f"them go in a folder named {FOREIGN}. For a calibration with no labels, give a folder "
            f"of images with no subfolder but {FOREIGN}."
        )
    return label_indices(samples, classes)
