"""Chooses the images that may fairly be scored, and says why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from training.data.files import class_name
from training.data.samples import NO_LABEL, Dataset, Sample
from training.data.splits import Shots, group_shots
from training.data.traffic import FOREIGN
from training.errors import DataError
from training.evaluation.seen import SEEN, Seen, hashes

Fate = Literal["own", "new", "used", "earlier part", "deferred", "repeat"]

_SENTENCES: dict[Fate, str] = {
    "own": "Scored: {:,} from the fit's own test split, which steered no choice and no threshold.",
    "new": "Scored: {:,} that the bundle has no record of having seen.",
    "used": "Left out: {:,} that served to train, to validate or to calibrate this bundle.",
    "earlier part": "Left out: {:,} in the train or val part, which the model may have seen.",
    "deferred": "Left out: {:,} that were captured for being deferred, and are no fair sample.",
    "repeat": "Left out: {:,} copies or further shots, as each object counts once.",
}
_NO_RECORD = (
    f"This bundle has no {SEEN}, the record of the images that it was made from. If any of these "
    "were among them, the figures flatter it."
)


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    samples: list[Sample]  # One for each object. Any first few are a random sample.
    explanation: list[str]
    doubts: list[str] = field(default_factory=list)
    foreign: list[Sample] = field(default_factory=list)  # From the data's own `foreign` folder.

    def name_of(self, sample: Sample) -> str:
        """Enough to find it again, and no path of this machine."""
        if isinstance(sample.source, Path):
            return class_name(f"{sample.source.parent.name}/{sample.source.name}")
        dataset = self.dataset
        parts = {"test": dataset.test, "val": dataset.validation, "train": dataset.train}
        part, samples = next((part, each) for part, each in parts.items() if sample in each)
        return f"{part if dataset.test or dataset.validation else 'x'}[{samples.index(sample)}]"


def select(dataset: Dataset, classes: Sequence[str], seen: Seen | None) -> Selection:
    """The fit's test images wherever they lie, and new images in the data's last part."""
    marked = {s for s in dataset.samples if s.label.lower() == FOREIGN and s.label not in classes}
    parts = group_shots(dataset)
    last = 2 if dataset.test else 1 if dataset.validation else 0
    tally: Counter[Fate] = Counter()
    chosen = []
    for number, objects in enumerate(parts):
        for shots in (shots for shots in objects if marked.isdisjoint(shots)):
            fate = _fate(shots, seen, in_last_part=number == last)
            if fate in ("own", "new"):
                chosen.append(shots)
                tally.update({fate: 1, "repeat": len(shots) - 1})
            else:
                tally[fate] += len(shots)
    samples, explanation = _one_each(chosen), _explain(tally)
    if not samples:
        raise DataError(
            f"No image of {dataset.name} can fairly be scored. {' '.join(explanation)} Give "
            "labelled images that the bundle has not seen."
        )
    _check_labels(dataset.name, samples, classes)
    foreign = _one_each([[sample] for sample in marked])
    return Selection(dataset, samples, explanation, [] if seen else [_NO_RECORD], foreign)


def select_test(dataset: Dataset, test: list[Sample]) -> Selection:
    """What `select` finds in the data of a fit that had this test split."""
    *_, objects = group_shots(replace(dataset, train=[], validation=[], test=test))
    tally: Counter[Fate] = Counter()
    tally["own"], tally["repeat"] = len(objects), len(test) - len(objects)
    tally["used"] = len(dataset.samples) - len(test)
    return Selection(dataset, _one_each(objects), _explain(tally))


def _fate(shots: Shots, seen: Seen | None, in_last_part: bool) -> Fate:
    if seen:
        known = hashes(shots)
        if not known.isdisjoint(seen.used):
            return "used"
        if not known.isdisjoint(seen.test):
            return "own"
    if all(sample.was_deferred for sample in shots):
        return "deferred"
    return "new" if in_last_part else "earlier part"


def _one_each(objects: Sequence[Shots]) -> list[Sample]:
    """In the order of their hashes: random, and the same however the files are named."""

    def key(sample: Sample) -> tuple[bytes, str]:
        return sample.digest, sample.label

    return sorted((min(shots, key=key) for shots in objects), key=lambda s: s.digest[::-1])


def _explain(tally: Counter[Fate]) -> list[str]:
    return [sentence.format(tally[fate]) for fate, sentence in _SENTENCES.items() if tally[fate]]


def _check_labels(name: str, samples: Sequence[Sample], classes: Sequence[str]) -> None:
    if loose := sum(sample.label == NO_LABEL for sample in samples):
        raise DataError(
            f"{loose:,} images of {name} have no label. --data needs class folders, a CSV, or a "
            ".npz with `y`; images of no class go under --ood."
        )
    if unknown := sorted({sample.label for sample in samples} - set(classes)):
        raise DataError(
            f"The model has no class {unknown[:5]}; it has {list(classes[:20])}. Classes are "
            "matched by name, and images of none of them go under --ood."
        )
