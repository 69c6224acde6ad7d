"""`demur compare`: two bundles on the same labelled images, and whether the new one may ship."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from scipy.stats import norm

from demur.bundle.folder import BundlePath, read_bundle, read_extra, read_manifest
from demur.data.cache import Cache, default_folder
from demur.data.captures import LabelledDataOptions, read_labelled
from demur.data.samples import FOREIGN, Dataset, Sample
from demur.data.selection import (
    MIN_IMAGES,
    OUT_OF_FOLD,
    SEEN,
    OutOfFoldAnswers,
    SeenImages,
    check_labels,
    hashes,
    one_each,
)
from demur.errors import DataError
from demur.images.files import printable
from demur.inference.devices import DeviceChoice
from demur.inference.engine import concatenate
from demur.inference.predictor import Predictor
from demur.options import Positional, run_command
from demur.promises.evidence import UNLABELLED
from demur.tensors import Mask, Outputs
from demur.terminal import say, warn
from demur.training.evaluation.intervals import TAIL, check_promises, share_of
from demur.training.evaluation.report import write
from demur.training.evaluation.results import Difference, PromiseCheck, Share, Verdict
from demur.training.evaluation.scores import Outcomes, decoded
from demur.training.evaluation.summary import counted, looser_promises, stated, title
from demur.training.evaluation.terminal import new_console, new_table
from demur.training.splits import flatten, group_shots

REJECTED = 3  # The exit status. 1 and 2 mean that no comparison was made.

_ROWS_PRINTED = 20
_ACCURACY, _FOREIGN_CAUGHT = "Accuracy", "Foreign images deferred"


class CompareOptions(LabelledDataOptions):
    """Compare two bundles on the same images. Exits with 3 if the new one should not ship."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    old: Annotated[BundlePath, Positional] = Field(description="the bundle in use")
    new: Annotated[BundlePath, Positional] = Field(description="the bundle to replace it")
    tolerance: float = Field(
        0, ge=0, le=1, description="a loss that passes, as a share: 0.01 is one point"
    )
    json_file: Path | None = Field(
        None, alias="json", description="write every figure and changed image here"
    )

    def stated_bit_depth(self) -> int:
        return read_manifest(self.new).decode.bit_depth


class Measure(BaseModel):
    name: str
    old: Share | None
    new: Share | None
    difference: Difference | None = Field(description="New minus old.")
    blocks_release: bool = False


class ChangedImage(BaseModel):
    name: str
    label: str
    old: str
    new: str
    deferred_by_old: bool
    deferred_by_new: bool


class Comparison(BaseModel):
    old: str
    new: str
    images: int
    measures: list[Measure]
    classes: list[Measure] = Field(description="Each class's accuracy.")
    old_promises: list[PromiseCheck]
    new_promises: list[PromiseCheck]
    changed: list[ChangedImage] = Field(description="Those that became wrong come first.")
    objections: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Side:
    """A bundle, and what it can answer fairly."""

    predictor: Predictor
    used: frozenset[int]
    out_of_fold: OutOfFoldAnswers | None

    @classmethod
    def of(cls, folder: Path, device: DeviceChoice) -> Self:
        bundle = read_bundle(folder)
        seen, answers = (read_extra(folder, bundle.manifest, name) for name in (SEEN, OUT_OF_FOLD))
        if not seen:
            warn(f"{folder} has no {SEEN}. If it was fitted on these images, they flatter it.")
        used = SeenImages.from_bytes(seen).used if seen else frozenset()
        return cls(
            Predictor(bundle, device=device),
            used,
            OutOfFoldAnswers.from_bytes(answers) if answers else None,
        )

    def learnt(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if not self.used.isdisjoint(hashes([sample]))]

    def without_fair_answer(self, samples: Sequence[Sample]) -> set[Sample]:
        learnt = self.learnt(samples)
        return set(learnt) - set(self.out_of_fold.of_images(learnt)[0] if self.out_of_fold else [])

    def answer(self, samples: Sequence[Sample]) -> Outcomes:
        """An image that it learnt from is answered by the fold that never saw it."""
        predictor, manifest = self.predictor, self.predictor.manifest
        learnt, parts = self.learnt(samples), []
        if self.out_of_fold and learnt:
            learnt, outputs = self.out_of_fold.of_images(learnt)
            parts.append(vars(outputs))
        rest = sorted(set(samples) - set(learnt), key=lambda sample: sample.digest)
        for pixels in decoded(rest, manifest.decode, f"Scoring with {manifest.name}"):
            outputs = predictor.run(pixels)
            parts.append(
                vars(outputs) | {"member_probabilities": outputs.member_probabilities[:, :0]}
            )
        row_of = {sample: row for row, sample in enumerate(learnt + rest)}
        rows = [row_of[sample] for sample in samples]
        outputs = Outputs(**{name: values[rows] for name, values in concatenate(parts).items()})
        index = {name: position for position, name in enumerate(manifest.classes)}
        labels = np.array([index.get(sample.label, UNLABELLED) for sample in samples])
        return Outcomes.of(predictor.policy, outputs, labels)


class Events(NamedTuple):
    """For each of n images: whether it happened, and whether the image counts at all."""

    happened: Mask
    counts: Mask


def paired_difference(old: Events, new: Events, tail: float = TAIL) -> tuple[float, float, float]:
    """New minus old, with its interval, by the delta method for two ratios on the same images.

    Half an image in each of the four cells keeps it honest on few (Agresti and Min, 2005).
    """
    weights = np.append(np.ones(len(old.counts)), [0.5] * 4)
    rates, influences = [], []
    for events, added in ((old, [0, 0, 1, 1]), (new, [0, 1, 0, 1])):
        counts = np.append(events.counts, [1] * 4)
        happened = np.append(events.happened, added) * counts
        rates.append(weights @ happened / (weights @ counts))
        influences.append((happened - rates[-1] * counts) / (weights @ counts))
    margin = norm.isf(tail) * np.sqrt(weights @ (influences[1] - influences[0]) ** 2)
    value = new.happened[new.counts].mean() - old.happened[old.counts].mean()
    centre = rates[1] - rates[0]
    return value, max(-1, min(value, centre - margin)), min(1, max(value, centre + margin))


def measure(
    name: str, old: Events, new: Events, is_good: bool, tolerance: float, tests: int = 1
) -> Measure:
    """It blocks a release when it is surely worse, after allowing for so many `tests`."""
    before, after = (share_of(e.happened[e.counts]) if e.counts.any() else None for e in (old, new))
    if not (before and after):
        return Measure(name=name, old=before, new=after, difference=None)
    value, low, high = paired_difference(old, new)
    verdict: Verdict = "no clear difference"
    if low > 0 or high < 0:
        verdict = "better" if (value > 0) == is_good else "worse"
    _, surely_low, surely_high = paired_difference(old, new, TAIL / tests)
    return Measure(
        name=name,
        old=before,
        new=after,
        difference=Difference(value=value, low=low, high=high, verdict=verdict),
        blocks_release=(-surely_high if is_good else surely_low) > tolerance,
    )


def measure_class(
    name: str, said: Sequence[NDArray[Any]], labels: NDArray[Any], tolerance: float, tests: int
) -> Measure:
    """Accuracy is not enough: a bundle that gives one label to all is right on that class."""
    old, new = (Events(each == labels, labels == name) for each in said)
    result = measure(name, old, new, True, tolerance, tests)
    result.blocks_release &= _youden(said[1], labels, name) < _youden(said[0], labels, name)
    return result


def _youden(said: NDArray[Any], labels: NDArray[Any], name: str) -> float:
    """The share of a class that gets its label, less the share of all others that get it."""
    members, named = labels == name, said == name
    return float(named[members].mean() - named[~members].sum() / max(1, np.sum(~members)))


def compare(options: CompareOptions) -> Comparison:
    sides = Side.of(options.old, options.device), Side.of(options.new, options.device)
    dataset = read_labelled(options, Cache(options.cache or default_folder()))
    samples = _fair_samples(dataset, sides)
    outcomes = [side.answer(samples) for side in sides]
    labels = np.array([sample.label for sample in samples], object)
    said = [
        np.array(side.predictor.manifest.classes, object)[each.predicted]
        for side, each in zip(sides, outcomes, strict=True)
    ]
    old, new = (dict(_events(*each, labels, sides)) for each in zip(outcomes, said, strict=True))
    measures = [measure(key[0], old[key], new[key], key[1], options.tolerance) for key in old]
    names = [name for name in dataset.classes if name in labels and name in _classes(sides)]
    by_class = [measure_class(name, said, labels, options.tolerance, len(names)) for name in names]
    promises = [  # They are about a bundle's own classes. To flag any other image is right.
        check_promises(side.predictor, each[each.labels != UNLABELLED])
        for side, each in zip(sides, outcomes, strict=True)
    ]
    differs = (said[0] != said[1]) | (outcomes[0].deferred != outcomes[1].deferred)
    changed = [
        ChangedImage(
            name=dataset.name_of(samples[i]),
            label=labels[i],
            old=said[0][i],
            new=said[1][i],
            deferred_by_old=outcomes[0].deferred[i],
            deferred_by_new=outcomes[1].deferred[i],
        )
        for i in np.flatnonzero(differs)
    ]
    changed.sort(key=lambda each: (each.new == each.label) - (each.old == each.label) or 2)
    return Comparison(
        old=sides[0].predictor.id,
        new=sides[1].predictor.id,
        images=len(samples),
        measures=measures,
        classes=by_class,
        old_promises=promises[0],
        new_promises=promises[1],
        changed=changed,
        objections=list(_objections(measures, by_class, promises)),
        warnings=list(looser_promises(*(side.predictor.promises for side in sides))),
    )


def _classes(sides: Sequence[Side]) -> list[str]:
    return list(dict.fromkeys(name for side in sides for name in side.predictor.manifest.classes))


def _fair_samples(dataset: Dataset, sides: Sequence[Side]) -> list[Sample]:
    """One shot of each object in the data's last part that both bundles can answer fairly."""
    train, validation, test = group_shots(dataset)
    objects = test or validation or train
    drawn = [shots for shots in objects if not all(sample.was_deferred for sample in shots)]
    every = flatten(drawn)
    unfair = set[Sample]().union(*(side.without_fair_answer(every) for side in sides))
    samples = one_each([fair for shots in drawn if (fair := [s for s in shots if s not in unfair])])
    for count, why in (
        (len(objects) - len(drawn), "were picked for being deferred, and are no fair sample"),
        (len(drawn) - len(samples), "a bundle has learnt from"),
    ):
        if count:
            say(f"Leaving out {count:,} images that {why}.")
    if learnt := len({sample for side in sides for sample in side.learnt(samples)}):
        say(
            f"{learnt:,} images served in a fit, and are answered by a fold that never saw them. "
            "They set its thresholds, so they cannot test its promises."
        )
    familiar = [sample for sample in samples if sample.label.lower() != FOREIGN]
    check_labels(dataset.name, familiar, _classes(sides), others_go=f"in a class {FOREIGN!r}")
    if len(samples) < MIN_IMAGES:
        raise DataError(
            f"{dataset.name} has {len(samples)} images that can compare these bundles fairly, and "
            f"at least {MIN_IMAGES} are needed. Label more of the audit, or give other images."
        )
    return samples


def _events(
    outcomes: Outcomes, said: NDArray[Any], labels: NDArray[Any], sides: Sequence[Side]
) -> Iterator[tuple[tuple[str, bool], Events]]:
    """Each measure's name, whether more of it is better, and its events. Both sides get all."""
    familiar = np.isin(labels, np.array(_classes(sides), object))
    accepted, wrong = ~outcomes.deferred, said != labels
    yield (_ACCURACY, True), Events(~wrong, familiar)
    yield (title("max_defer", None), False), Events(outcomes.deferred, familiar)
    yield (title("max_error", None), False), Events(wrong, accepted)
    yield (title("ood_rate", None), False), Events(outcomes.ood, familiar)
    yield (title("coverage", None), True), Events(outcomes.covered, familiar)
    if not familiar.all():
        yield (_FOREIGN_CAUGHT, True), Events(outcomes.deferred, ~familiar)
    promised = [
        (name, label) for side in sides for name, label, _ in side.predictor.promises.each()
    ]
    for name, label in dict.fromkeys(each for each in promised if each[1] is not None):
        members = labels == label
        events = {
            "max_miss": Events(wrong & accepted, members),
            "max_escape": Events((said == label) & accepted, familiar & ~members),
            "class_coverage": Events(outcomes.covered, members),
        }
        yield (title(name, label), name == "class_coverage"), events[name]


def _objections(
    measures: list[Measure], classes: list[Measure], promises: list[list[PromiseCheck]]
) -> Iterator[str]:
    """A promise is judged by its limit, and not against the old bundle."""
    broken = [[each for each in side if each.standing == "broken"] for side in promises]
    # An old bundle that breaks a promise defers too little, and is no measure of the right share.
    gated = [_ACCURACY, _FOREIGN_CAUGHT, *[title("max_defer", None)] * (not broken[0])]
    for each in measures:
        if each.blocks_release and each.name in gated:
            yield f"{each.name}: worse, from {counted(each.old)} to {counted(each.new)}."
    for each in (each for each in classes if each.blocks_release):
        yield f"Accuracy on {each.name!r}: worse, from {counted(each.old)} to {counted(each.new)}."
    for check in broken[1]:
        yield (
            f"{title(check.name, check.label)}: the new bundle promises "
            f"{stated(check.name, check)}, and gives {counted(check.measured)}."
        )


def print_comparison(comparison: Comparison) -> None:
    console = new_console()
    by_change = sorted(comparison.classes, key=lambda m: m.difference.high if m.difference else 0)
    for subject, measures in (
        (f"On {comparison.images:,} images", comparison.measures),
        ("Accuracy by class", by_change),
    ):
        table = new_table(subject, "Old", "New", "Points (95%)", "")
        for each in measures[:_ROWS_PRINTED]:
            cells = [counted(side).replace(" (", "\n(") for side in (each.old, each.new)]
            if change := each.difference:
                low, value, high = (
                    f"{100 * x:+z.1f}" for x in (change.low, change.value, change.high)
                )
                cells += [f"{value}\n({low} to {high})", change.verdict]
            table.add_row(printable(each.name), *cells)
        console.print(table)
    table = new_table("Promise", "Old", "New")
    made = [
        {title(c.name, c.label): f"{stated(c.name, c)}\n{c.standing}" for c in side}
        for side in (comparison.old_promises, comparison.new_promises)
    ]
    for name in list(made[1] | made[0])[:_ROWS_PRINTED]:
        table.add_row(printable(name), *(side.get(name, "") for side in made))
    console.print(table)
    lines = [f"{len(comparison.changed):,} images changed their label or their deferral."]
    for image in comparison.changed[: _ROWS_PRINTED // 2]:
        old, new = (" (deferred)" * each for each in (image.deferred_by_old, image.deferred_by_new))
        lines.append(f"  {image.name} is {image.label!r}: {image.old!r}{old} → {image.new!r}{new}")
    lines += ["--json FILE has every image, class and promise.", "", *comparison.objections]
    outcome = "should not replace" if comparison.objections else "shows nothing against replacing"
    for line in (*lines, f"{comparison.new} {outcome} {comparison.old}."):
        console.print(printable(line), soft_wrap=True)


def report(options: CompareOptions) -> None:
    comparison = compare(options)
    print_comparison(comparison)
    for warning in comparison.warnings:
        warn(warning)
    if options.json_file:
        write(options.json_file, f"{comparison.model_dump_json(indent=2)}\n")
    if comparison.objections:
        sys.exit(REJECTED)


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur compare", CompareOptions, report, argv)
