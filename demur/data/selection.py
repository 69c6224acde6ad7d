"""From a data set to evidence: one shot of each object, its history, and a bundle's scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from demur.data.samples import (
    Dataset,
    Sample,
    Shots,
    chunks,
    flatten,
    group_shots,
    labels_of,
    load_pixels,
)
from demur.data.seen import SeenImages, hashes
from demur.errors import DataError
from demur.images.decoding import DecodeRule
from demur.inference.predictor import Predictor
from demur.promises.change import last_change
from demur.promises.eligibility import is_fair
from demur.promises.evidence import (
    NO_LABEL,
    UNLABELLED,
    History,
    Origin,
    Rows,
    Seen,
    history,
)
from demur.tensors import Integers, Mask, Outputs, Pixels
from demur.terminal import track

USED = "that served to train, to validate or to calibrate a bundle"


@dataclass(frozen=True)
class Objects:
    samples: list[Sample]  # One shot of each. Any first few are a random sample.
    history: History
    shots: Integers  # How many each has.

    def __getitem__(self, kept: Mask) -> "Objects":
        samples = [self.samples[row] for row in np.flatnonzero(kept)]
        return Objects(samples, self.history[kept], self.shots[kept])

    def left_out(self, kept: Mask) -> list[str]:
        """A sentence for each reason why an image is not among the `kept`."""
        origin, seen, counts = self.history.origin, self.history.seen, self.shots * ~kept
        reasons = {
            USED: seen != Seen.NEVER,
            "that were captured for being deferred": origin == Origin.DEFERRED,
            "in a train or val part, which the model may have seen": ~is_fair(self.history),
            "from before the traffic last changed": ~kept,
        }
        sentences = []
        for reason, applies in reasons.items():
            if count := counts[applies].sum():
                sentences.append(f"Left out: {count:,} {reason}.")
            counts[applies] = 0
        if repeats := np.sum(self.shots[kept] - 1):
            sentences.append(
                f"Left out: {repeats:,} copies or further shots, as each object counts once."
            )
        return sentences


def objects_of(dataset: Dataset, classes: Sequence[str], seen: SeenImages) -> Objects:
    """The fit's own test images are held out wherever they lie."""
    objects = sorted(flatten(list(group_shots(dataset))), key=lambda s: first_shot(s).digest[::-1])
    samples = [first_shot(shots) for shots in objects]
    known = history_of(samples, classes)
    for row, shots in enumerate(objects if seen.used else []):
        known.seen[row] = seen.how(pixels := hashes(shots))
        if not pixels.isdisjoint(seen.test):
            known.origin[row] = Origin.HELD_OUT
    return Objects(samples, known, np.array([len(shots) for shots in objects], int))


def first_shot(shots: Shots) -> Sample:
    """By their hashes: at random, and the same however the files are named."""
    return min(shots, key=lambda sample: (sample.rank, sample.digest, sample.label))


def one_each(samples: list[Sample]) -> list[Sample]:
    return objects_of(Dataset("", samples), [], SeenImages()).samples


def history_of(samples: Sequence[Sample], classes: Sequence[str]) -> History:
    labels = labels_of(samples, classes)
    return history(labels, [each.origin for each in samples], [each.time for each in samples])


def check_labels(
    dataset: Dataset, samples: Sequence[Sample], classes: Sequence[str], remedy: str = ""
) -> None:
    """To an inspection, a class that it does not know is one more kind of defect."""
    if loose := sum(sample.label == NO_LABEL for sample in samples):
        raise DataError(
            f"{loose:,} of the {len(samples):,} images of {dataset.name} have no label. Give "
            f"every one a class folder or a label: people leave out the hard ones.{remedy}"
        )
    unknown = sorted({each.label for each in samples if each.has_class(classes)} - {*classes})
    if unknown and not dataset.good:
        raise DataError(
            f"The model has no class {unknown[:5]}; it has {list(classes[:20])}. Classes are "
            f"matched by name, and images of none of them go in a folder named foreign.{remedy}"
        )


def decoded(samples: Sequence[Sample], rule: DecodeRule, description: str) -> Iterator[Pixels]:
    for batch in track(chunks(samples, batch_size(rule)), description):
        yield load_pixels(batch, rule)


def batch_size(rule: DecodeRule) -> int:
    return max(1, min(256, 400_000 // (rule.width * rule.height)))


def run_on(predictor: Predictor, samples: Sequence[Sample]) -> Outputs:
    description = f"Scoring {len(samples):,} images with {predictor.manifest.name}"
    batches = decoded(samples, predictor.manifest.decode, description)
    return Outputs.join(predictor.run(pixels).without_members() for pixels in batches)


def traffic_since(
    dataset: Dataset, old: Predictor | None = None, scored: Rows | None = None
) -> float:
    """When today's traffic began, by what was served and by the `old` bundle's `scored` rows.

    The audit's answers show a change whether or not anyone has labelled them.
    """
    since, by_model = old.manifest.since if old else 0, defaultdict[str, list[Any]](list)
    for model, time, answer in dataset.served:
        by_model[model].append((time, answer))
    for model, served in by_model.items():
        times, answers = zip(*served, strict=True)
        classes = 1 + max(
            each["index"] for one in answers for each in one["probabilities"] or [one]
        )
        judge = old if old and model in old.names_in_store else None
        known = history(np.full(len(times), UNLABELLED), Origin.AUDIT, times)
        rows = Rows.of_answers(answers, known, len(judge.manifest.classes) if judge else classes)
        since = max(since, last_change(rows, judge.certificate if judge else None, since))
    return (
        last_change(scored, old.certificate if old else None, since, bool(dataset.good))
        if scored
        else since
    )
