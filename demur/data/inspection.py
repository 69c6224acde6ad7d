"""Reads a data set as an inspection does: one class is the good parts, and all else is a defect."""

import re
from dataclasses import replace
from pathlib import Path

from demur.data.files import class_name, part_named
from demur.data.samples import Dataset, Sample
from demur.errors import DataError
from demur.promises.evidence import DEFECT_LABEL, FOREIGN_LABEL, NO_LABEL, SKIPPED_LABEL, Origin

GOOD_LABEL = "good"  # The class of a folder of plain images.

_SOUNDS_GOOD = re.compile(r"good|ok(ay)?|normal|pass(ed)?|no[ _-]?defects?", re.IGNORECASE)
_SOUNDS_DEFECTIVE = re.compile(
    r"defect(s|ive)?|bad|ng|nok|fail(ed)?|reject(s|ed)?|(ab|a)normal|anomal\w+", re.IGNORECASE
)


def with_good_class(dataset: Dataset, stated: str | None) -> Dataset:
    """For a fit. It inspects if a good class is `stated`, or if there is only one to train on."""
    if dataset.classes == [NO_LABEL]:
        _check_plain_images(dataset)
        name = class_name(stated or GOOD_LABEL)
        dataset = dataset.mapped(lambda part: [replace(each, label=name) for each in part])
    taught = {each.label for each in dataset.train or dataset.samples} - {SKIPPED_LABEL}
    if stated is None:
        tested = {each.label for each in dataset.validation + dataset.test} or taught
        if len(taught) != 1 or not taught <= tested:  # `train/images` is no class.
            return dataset
        if _SOUNDS_DEFECTIVE.fullmatch(stated := min(taught)):
            raise DataError(
                f"{dataset.name} has only {stated!r} to train on. An inspection starts from good "
                "parts, and a classifier needs two classes. If they are good, give "
                f"--good {stated}."
            )
    if not any(_is_named(name, stated) for name in dataset.classes):
        raise DataError(
            f"--good: {dataset.name} has no class {stated!r}. It has {dataset.classes[:20]}."
        )
    return for_inspection(dataset, class_name(stated))


def _check_plain_images(dataset: Dataset) -> None:
    """They are all about to be taught as good."""
    folders = {each.source.parent.name for each in dataset.samples if isinstance(each.source, Path)}
    tests = dataset.test or "test" in map(part_named, folders)
    captured = any(each.origin in (Origin.AUDIT, Origin.DEFERRED) for each in dataset.samples)
    if tests or captured or _SOUNDS_DEFECTIVE.fullmatch(dataset.name):
        raise DataError(
            f"{dataset.name} has images with no labels, and some may be defective. Lay it out as "
            "CLASS/IMAGE or train/CLASS/IMAGE, or give a CSV of paths and labels. To start an "
            "inspection, put the good parts alone in a folder named good."
        )


def for_inspection(dataset: Dataset, good: str) -> Dataset:
    """A part may have good faces and a defective one. Each kind counts once for its own rate."""
    for name in dataset.classes:
        if _SOUNDS_GOOD.fullmatch(name) and not _is_named(name, good):
            raise DataError(
                f"The good parts are {good!r}, so {name!r} in {dataset.name} would be taught as a "
                f"kind of defect. If those are good too, label them {good!r}."
            )

    def read(sample: Sample) -> Sample:
        if _is_named(sample.label, good):
            return replace(sample, label=good)
        label = DEFECT_LABEL if _is_named(sample.label, FOREIGN_LABEL) else sample.label
        keys = {key if isinstance(key, bytes) else (DEFECT_LABEL, key) for key in sample.group_keys}
        return replace(sample, label=label, group_keys=frozenset(keys))

    dataset = dataset.mapped(lambda part: [*map(read, part)])
    # That defects come or go is no change in the traffic.
    defects = {each.time for each in dataset.samples if each.has_class() and each.label != good}
    served = [
        (model, time, answer) for model, time, answer in dataset.served if time not in defects
    ]
    return replace(dataset, good=good, served=served)


def _is_named(label: str, name: str) -> bool:
    return label.casefold() == class_name(name).casefold()
