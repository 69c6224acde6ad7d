"""`demur compare`: two bundles on the same labelled images, and whether the new one may ship."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from scipy.stats import norm

from demur.bundle.folder import BundlePath, read_bundle, read_manifest
from demur.data.options import DataOptions
from demur.data.samples import Dataset, Sample, natural_order
from demur.data.seen import NO_RECORD, OutOfFoldAnswers, SeenImages, hashes
from demur.data.selection import (
    check_labels,
    history_of,
    objects_of,
    run_on,
    traffic_since,
)
from demur.data.sources import read_dataset
from demur.errors import BundleError, DataError
from demur.images.files import printable
from demur.inference.devices import DeviceChoice
from demur.inference.predictor import Predictor
from demur.options import Positional
from demur.promises.definitions import Events, Outcomes
from demur.promises.eligibility import MIN_IMAGES, is_fair, may_certify, may_test
from demur.promises.evidence import SKIPPED_LABEL, Rows, Seen
from demur.promises.renewal import looser_promises
from demur.promises.risk_control import Certificate
from demur.promises.standing import (
    TAIL,
    Difference,
    PromiseCheck,
    Share,
    Verdict,
    check_promises,
    counted,
    share_of,
    stated,
    title,
)
from demur.tensors import Mask, Outputs
from demur.terminal import new_table, run_command, say, show, warn, write

REJECTED = 3  # The exit status. 1 and 2 mean that no comparison was made.

_ROWS_PRINTED = 20
_ACCURACY, _FOREIGN_CAUGHT = "Accuracy", "Foreign images deferred"
_GOOD_DEFERRED, _ESCAPED = "Good parts sent to a person", "Defects that pass"


class CompareOptions(DataOptions):
    """Compare two bundles on the same images. Exits with 3 if the new one should not ship."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    old: Annotated[BundlePath, Positional] = Field(description="the bundle in use")
    new: Annotated[BundlePath, Positional] = Field(description="the bundle to replace it")
    data: str = Field(description="a reviewed capture folder, class folders, a table or a .npz")
    allow_looser: bool = Field(False, description="let a promise that is looser than the old pass")
    tolerance: float = Field(
        0, ge=0, le=1, description="a loss that passes, as a share: 0.01 is one point"
    )
    json_file: Path | None = Field(
        None, alias="json", description="write every figure and changed image here"
    )

    def stated_bit_depth(self) -> int:
        return read_manifest(self.new).decode.bit_depth

    def bundle_in_use(self) -> Path:
        return self.old

    def stated_good(self) -> str | None:
        old, new = (read_manifest(each).good for each in (self.old, self.new))
        if old != new:
            raise BundleError(
                "An inspection can be compared only with one that has the same good class, and "
                f"these bundles have {old!r} and {new!r}."
            )
        return new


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
    good: str | None = Field(None, description="Only in inspection: the good class.")
    measures: list[Measure]
    classes: list[Measure] = Field(description="Each class's accuracy.")
    old_promises: list[PromiseCheck]
    new_promises: list[PromiseCheck]
    changed: list[ChangedImage] = Field(description="Those that became wrong come first.")
    objections: list[str]
    warnings: list[str]


class Side:
    """A bundle, and what it can answer fairly."""

    def __init__(self, folder: Path, device: DeviceChoice) -> None:
        self.predictor = Predictor(read_bundle(folder), device=device)
        self.manifest = self.predictor.manifest
        self.seen = SeenImages.read(folder, self.manifest)
        self._out_of_fold = OutOfFoldAnswers.read(folder, self.manifest)
        if not self.seen.used:
            warn(f"{folder}: {NO_RECORD}")

    def without_fair_answer(self, samples: Sequence[Sample]) -> set[Sample]:
        answered = set(self._out_of_fold.keys.tolist() if self._out_of_fold else [])
        known = ((sample, hashes([sample])) for sample in samples)
        return {s for s, h in known if self.seen.how(h) == Seen.BY_MODEL and min(h) not in answered}

    def answer(self, samples: Sequence[Sample]) -> Rows:
        """An image that it learnt from is answered by the fold that never saw it."""
        learnt, parts = list[Sample](), []
        if self._out_of_fold:
            learnt, outputs = self._out_of_fold.of_images(samples)
            parts.append(outputs)
        if rest := sorted(set(samples) - set(learnt), key=lambda sample: sample.digest):
            parts.append(run_on(self.predictor, rest))
        row_of = {sample: row for row, sample in enumerate(learnt + rest)}
        known = history_of(samples, self.manifest.classes)
        known.seen[:] = [self.seen.how(hashes([sample])) for sample in samples]
        return Rows.of(Outputs.join(parts)[[row_of[sample] for sample in samples]], known)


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
    sides = Side(options.old, options.device), Side(options.new, options.device)
    classes = list(dict.fromkeys(name for side in sides for name in side.manifest.classes))
    dataset = read_dataset(options).to_test_on()
    samples, rows = _todays_evidence(dataset, sides, classes)
    certificates = [side.predictor.certificate for side in sides]
    outcomes = [each.rule.outcomes(own) for each, own in zip(certificates, rows, strict=True)]
    labels = np.array([sample.label for sample in samples], object)
    said = [
        np.array(c.terms.classes, object)[own.predicted]
        for c, own in zip(certificates, rows, strict=True)
    ]
    familiar = np.isin(labels, np.array(classes, object))
    made = {(name, label): None for c in certificates for name, label, _ in c.promises.each()}
    old, new = (
        dict(_events(c, decided, familiar, made))
        for c, decided in zip(certificates, outcomes, strict=True)
    )
    measures = [measure(key[0], old[key], new[key], key[1], options.tolerance) for key in old]
    names = [] if dataset.good else natural_order(set(labels[familiar]))
    by_class = [measure_class(name, said, labels, options.tolerance, len(names)) for name in names]
    promises = [*map(check_promises, certificates, outcomes, map(may_test, rows))]
    looser = list(looser_promises(*(each.promises for each in certificates)))
    objections = list(_objections(measures, by_class, promises, dataset.good))
    if looser and not options.allow_looser:
        objections += [*looser, "--allow-looser lets a looser promise pass."]
    warnings = looser if options.allow_looser else []
    if [side.manifest.method for side in sides] == ["split", "cross-fit"]:
        warnings.append("The old promises are proved, and the new ones only checked by simulation.")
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
        good=dataset.good,
        measures=measures,
        classes=by_class,
        old_promises=promises[0],
        new_promises=promises[1],
        changed=changed,
        objections=objections,
        warnings=warnings,
    )


def _todays_evidence(
    dataset: Dataset, sides: Sequence[Side], classes: Sequence[str]
) -> tuple[list[Sample], list[Rows]]:
    """One shot of each object in the data's last part that both answer fairly, and their rows."""
    held_out = list(compress(dataset.samples, is_fair(history_of(dataset.samples, classes))))
    unfair = set[Sample]().union(*(side.without_fair_answer(held_out) for side in sides))
    if unfair:
        say(f"Left out: {len(unfair):,} that a bundle has learnt from.")
    dataset = dataset.mapped(
        lambda part: [each for each in part if each not in unfair and each.label != SKIPPED_LABEL]
    )
    objects = objects_of(dataset, classes, SeenImages())
    since = max(traffic_since(dataset, sides[0].predictor), sides[1].manifest.since)
    kept = may_certify(objects.history, since)
    say(*objects.left_out(kept))
    if len(samples := objects[kept].samples) < MIN_IMAGES:
        raise DataError(
            f"{dataset.name} has {len(samples)} images that can compare these bundles fairly, and "
            f"at least {MIN_IMAGES} are needed. Label more of today's audit, or give other images."
        )
    check_labels(dataset, samples, classes)
    rows = [side.answer(samples) for side in sides]
    if used := np.sum(~may_test(rows[1])):
        say(f"{used:,} images made the new bundle, so they cannot show that it keeps a promise.")
    return samples, rows


def _events(
    certificate: Certificate,
    outcomes: Outcomes,
    familiar: Mask,
    made: Iterable[tuple[str, str | None]],
) -> Iterator[tuple[tuple[str, bool], Events]]:
    """Each measure's name, whether more of it is better, and its events. Both sides get all."""
    classes = certificate.terms.classes
    if certificate.terms.inspects:
        yield (_GOOD_DEFERRED, False), outcomes.good_deferred
        yield (_ESCAPED, False), outcomes.escaped
        return
    yield (_ACCURACY, True), Events(~outcomes.wrong, familiar)
    yield (title("max_defer", None), False), Events(outcomes.deferred, familiar)
    if not familiar.all():
        yield (_FOREIGN_CAUGHT, True), Events(outcomes.deferred, ~familiar)
    for name, label in (each for each in made if each[0] != "max_defer"):
        index = None if label is None else [*classes, label].index(label)
        failed, counts = outcomes.failures(name, index)
        covers = name.endswith("coverage")
        yield (title(name, label), covers), Events(failed ^ covers, counts)


def _objections(
    measures: list[Measure],
    classes: list[Measure],
    promises: list[list[PromiseCheck]],
    good: str | None,
) -> Iterator[str]:
    """A promise is judged by its limit, and not against the old bundle."""
    broken = [[each for each in side if each.standing == "broken"] for side in promises]
    # An old bundle that breaks a promise defers too little, and is no measure of the right share.
    deferrals = [] if broken[0] else [title("max_defer", None), _GOOD_DEFERRED]
    gated = [_ACCURACY, _FOREIGN_CAUGHT, _ESCAPED, *deferrals]
    for each in measures:
        if each.blocks_release and each.name in gated:
            yield f"{each.name}: worse, from {counted(each.old)} to {counted(each.new)}."
    for each in (each for each in classes if each.blocks_release):
        yield f"Accuracy on {each.name!r}: worse, from {counted(each.old)} to {counted(each.new)}."
    for check in broken[1]:
        yield (
            f"{title(check.name, check.label, good)}: the new bundle promises "
            f"{stated(check.name, check)}, and gives {counted(check.measured)}."
        )


def print_comparison(comparison: Comparison) -> None:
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
        if measures:
            show(table)
    table = new_table("Promise", "Old", "New")
    made = [
        {
            title(c.name, c.label, comparison.good): f"{stated(c.name, c)}\n{c.standing}"
            for c in side
        }
        for side in (comparison.old_promises, comparison.new_promises)
    ]
    for name in list(made[1] | made[0])[:_ROWS_PRINTED]:
        table.add_row(printable(name), *(side.get(name, "") for side in made))
    show(table)
    lines = [f"{len(comparison.changed):,} images changed their label or their deferral."]
    for image in comparison.changed[: _ROWS_PRINTED // 2]:
        old, new = (" (deferred)" * each for each in (image.deferred_by_old, image.deferred_by_new))
        lines.append(f"  {image.name} is {image.label!r}: {image.old!r}{old} → {image.new!r}{new}")
    lines += ["--json FILE has every image, class and promise.", "", *comparison.objections]
    outcome = "should not replace" if comparison.objections else "shows nothing against replacing"
    show(*lines, f"{comparison.new} {outcome} {comparison.old}.")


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
