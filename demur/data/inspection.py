"""Reads a data set as an inspection does: one class is the good parts, and all else is a defect."""

import re
import unicodedata
from dataclasses import replace
from pathlib import Path

from demur.data.files import class_name, part_named
from demur.data.samples import Dataset, Sample
from demur.data.selection import decoded
from demur.errors import DataError
from demur.inference.predictor import Predictor
from demur.promises.evidence import DEFECT_LABEL, FOREIGN_LABEL, NO_LABEL, SKIPPED_LABEL, Origin
from demur.terminal import say

GOOD_LABEL = "good"  # The class of a folder of plain images.

DRAWING_MARK = ".boxes"  # In the name of a picture with regions drawn on it.

_GOOD = r"good|ok(ay)?|normal|pass(ed)?|non?[ _-]?defect(s|ive)?|defect[ _-]?free"
_DEFECTIVE = (
    r"defect(s|ive)?|bad|ng|nok|not[ _-]?(ok|good)|fail(ed)?|reject(s|ed)?|abnormal|anomal[a-z]+|"
    r"scrap|flaws?|fault(s|y)|broken|damaged?|(scratch|crack|dent|stain)(e?s|ed)?"
)


def with_good_class(dataset: Dataset, stated: str | None) -> Dataset:
    """For a fit. It inspects if a good class is `stated`, or if there is only one to train on."""
    if dataset.classes == [NO_LABEL]:
        _check_plain_images(dataset)
        dataset = _all_labelled(dataset, class_name(stated or GOOD_LABEL))
    taught = {each.label for each in dataset.train or dataset.samples} - {SKIPPED_LABEL}
    if stated is None:
        tested = {each.label for each in dataset.validation + dataset.test} or taught
        if len(taught) != 1 or not taught <= tested:  # `train/images` is no class.
            return dataset
        if _sounds_defective(stated := min(taught)):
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
    if tests or captured or _sounds_defective(dataset.name):
        raise DataError(
            f"{dataset.name} has images with no labels, and some may be defective. Lay it out as "
            "CLASS/IMAGE or train/CLASS/IMAGE, or give a CSV of paths and labels. To start an "
            "inspection, put the good parts alone in a folder named good."
        )


def for_inspection(dataset: Dataset, good: str) -> Dataset:
    """A part may have good faces and a defective one. Each kind counts once for its own rate."""
    if drawn := [
        s
        for s in dataset.samples
        if isinstance(s.source, Path) and f"{DRAWING_MARK}." in s.source.name
    ]:
        raise DataError(
            f"{len(drawn):,} images, such as {dataset.name_of(drawn[0])}, have boxes drawn on "
            "them. Label the unmarked copies that `demur predict --review` makes."
        )
    if dataset.classes == [NO_LABEL] and _is_named(dataset.name, good):
        dataset = _all_labelled(dataset, good)
    elif dataset.classes == [NO_LABEL] and re.fullmatch(_DEFECTIVE, dataset.name, re.IGNORECASE):
        dataset = _all_labelled(dataset, DEFECT_LABEL)
    for name in dataset.classes:
        plain = unicodedata.normalize("NFKC", name).strip(".,;:!'\"")
        sounds_good = _is_named(plain, good) or re.fullmatch(_GOOD, plain, re.IGNORECASE)
        if sounds_good and not _is_named(name, good):
            raise DataError(
                f"The good parts are {good!r}, so {name!r} in {dataset.name} would be taught as a "
                f"kind of defect. If those are good too, label them {good!r}."
            )

    def read(sample: Sample) -> Sample:
        if _is_named(sample.label, good):
            return replace(sample, label=good)
        label = DEFECT_LABEL if _is_named(sample.label, FOREIGN_LABEL) else sample.label
        keys = {
            f"{DEFECT_LABEL} {key}" if isinstance(key, str) else key for key in sample.group_keys
        }
        return replace(sample, label=label, group_keys=frozenset(keys))

    dataset = dataset.mapped(lambda part: [*map(read, part)])
    # That defects come or go is no change in the traffic.
    defects = {each.time for each in dataset.samples if each.has_class() and each.label != good}
    served = [
        (model, time, answer) for model, time, answer in dataset.served if time not in defects
    ]
    return replace(dataset, good=good, served=served)


def picked_defects(dataset: Dataset, old: Predictor) -> set[Sample]:
    """A folder's defects, if the `old` bundle defers them all, as it would if it had found them."""
    folder = [s for s in dataset.samples if s.origin == Origin.HELD_OUT and s.has_class()]
    defects = [each for each in folder if dataset.good not in (None, each.label)]
    decided = (
        old.predict(pixels)
        for pixels in decoded(defects, old.manifest.decode, "Scoring the defects")
    )
    if not defects or not all(each.defer for batch in decided for each in batch):
        return set()
    say(
        f"{old.manifest.name} defers all the {len(defects):,} defects in {dataset.name}. If it "
        "found them, they say nothing of those that it misses, so they certify no escape rate. If "
        "they were found without it, give --fair-defects."
    )
    return set(defects)


def _all_labelled(dataset: Dataset, label: str) -> Dataset:
    return dataset.mapped(lambda part: [replace(each, label=label) for each in part])


def _sounds_defective(name: str) -> bool:
    """By its first telling word, as in `scratches_2024` but not `no_defects`."""
    word = re.search(rf"(?<![a-z])(?:{_GOOD}|(?P<bad>{_DEFECTIVE}))(?![a-z])", name.lower())
    return bool(word and word["bad"])


def _is_named(label: str, name: str) -> bool:
    return label.casefold() == class_name(name).casefold()
