"""`demur calibrate`: renews a bundle's promises on the user's own traffic. It needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field, JsonValue

from demur.bundle.folder import REPORT, check_destination, read_bundle, read_extras
from demur.commands.renewing import RenewalOptions, print_promises, write_renewed
from demur.data.inspection import picked_defects
from demur.data.samples import Dataset
from demur.data.seen import NO_RECORD, SEEN, SeenImages, hashes
from demur.data.selection import Objects, check_labels, objects_of, run_on, traffic_since
from demur.data.sources import read_dataset
from demur.errors import DataError
from demur.inference.predictor import Predictor
from demur.promises.eligibility import MIN_IMAGES, may_certify
from demur.promises.evidence import (
    FOREIGN,
    FOREIGN_LABEL,
    Calibration,
    Rows,
    ThresholdGrid,
    is_familiar,
)
from demur.promises.renewal import choose_rows
from demur.promises.risk_control import Certificate
from demur.promises.standing import is_near_chance, mean_over_classes
from demur.promises.terms import Caveat
from demur.terminal import run_command, say, warn

_WITHOUT_LABELS = " To calibrate with no labels, give a folder with no subfolder but foreign."


class CalibrateOptions(RenewalOptions):
    """Write a new bundle from an old one and a random sample of your traffic, with no refit."""

    data: str = Field(
        description="a capture folder, class folders, a table or a .npz; or unlabelled images"
    )


def calibrate(options: CalibrateOptions) -> Path:
    check_destination(options.out, made_from=options.model)
    bundle = read_bundle(options.model)
    extras = read_extras(options.model, bundle.manifest)
    bundle.manifest.check(options)
    old = Predictor(bundle, device=options.device)
    seen = SeenImages.read(options.model, bundle.manifest)
    dataset = read_dataset(options).with_origins(all_new=options.unseen)
    picked = set() if options.fair_defects else picked_defects(dataset, old)
    dataset = dataset.mapped(lambda part: [each for each in part if each not in picked])
    traffic = _traffic(dataset, bundle.manifest.classes, seen)

    scored = Rows.of(run_on(old, traffic.samples), traffic.history)
    labelled = _check_labels(dataset, bundle.manifest.familiar(scored))
    terms = options.terms(bundle.manifest, old.certificate)
    terms = terms.model_copy(update={"since": traffic_since(dataset, old, scored)})
    untested = [name for each in terms.caveats if each.kind == "untested" for name in each.classes]
    rows, terms = choose_rows(scored, scored, terms, options.certify_on, added=untested)
    if stale := len(scored) - len(rows):
        say(f"Left out: {stale:,} from before the traffic last changed.")
    calibration = replace(bundle.calibration, rows=rows, earlier=bundle.calibration.labelled)
    if labelled:
        calibration = Calibration(rows, ThresholdGrid.from_part_of(rows))
    flagged, _ = old.rule.flags(terms.familiar(rows))
    looked_foreign = flagged.mean() > min(0.5, 2 * old.promises.ood_rate.rate + 0.05)
    remark = Caveat(kind="looked_foreign", share=flagged.mean())
    record: JsonValue = {
        "from": old.id,
        "data": dataset.name,
        "images": len(rows),
        "labelled": labelled,
    }
    changes = {
        "since": max(terms.since, rows.time.min()),  # These replace all earlier evidence.
        "name": options.out.resolve().name,
        "method": "split" if labelled else terms.method,
        "caveats": [*terms.caveats, remark] if looked_foreign else terms.caveats,
        "provenance": terms.provenance | {"calibrated": record},
    }
    renewed = replace(bundle, manifest=terms.model_copy(update=changes), calibration=calibration)
    had_report = extras.pop(REPORT, None)
    if seen.used:
        recalibrated = seen.recalibrated | hashes(traffic.samples)
        extras[SEEN] = replace(seen, recalibrated=recalibrated).to_bytes()
    new = write_renewed(options, renewed, extras, old.certificate)

    print_promises(f"On these {len(rows):,} images", rows, {"old ": old.certificate, "new ": new})
    _report_flags(rows, old.certificate, new, looked_foreign)
    if had_report:
        say(
            f"{REPORT} described the old thresholds, and is left out. For a new one, run "
            f"`demur evaluate {options.out} --data DATA` on other labelled images."
        )
    say(f"\nWrote {options.out}. Serve it with: demur serve --model {options.out}")
    return options.out


def _traffic(dataset: Dataset, classes: Sequence[str], seen: SeenImages) -> Objects:
    if not seen.used:
        warn(NO_RECORD)
    objects = objects_of(dataset, classes, seen)
    kept = may_certify(objects.history)
    traffic, left_out = objects[kept], objects.left_out(kept)
    if dataset.good:  # Any defects among unlabelled images would raise the threshold over them.
        remedy = f" Good parts alone go in a folder named {dataset.good}."
        check_labels(dataset, traffic.samples, classes, remedy)
    elif any(each.has_class(classes) for each in traffic.samples):
        check_labels(dataset, traffic.samples, classes, _WITHOUT_LABELS)
    if (count := is_familiar(traffic.history.label, bool(dataset.good)).sum()) < MIN_IMAGES:
        which = "good parts" if dataset.good else "images of the model's classes"
        raise DataError(
            f"{dataset.name} has {count} distinct {which} to calibrate on. "
            f"It needs at least {MIN_IMAGES}, and several hundred for useful promises."
            + "".join(f" {sentence}" for sentence in left_out)
        )
    say(*left_out)
    return traffic


def _check_labels(dataset: Dataset, familiar: Rows) -> bool:
    """Whether there are any."""
    accuracy = mean_over_classes(~familiar.wrong, familiar.label)
    labelled = bool(np.all(familiar.label >= 0))
    chance = 1 / familiar.probabilities.shape[1]
    if labelled and not dataset.good and is_near_chance(accuracy, chance):
        raise DataError(
            f"The model's accuracy on {dataset.name} is {accuracy:.1%}, near chance. Either the "
            "labels or the bundle are the wrong ones, or these images need a new fit."
        )
    return labelled


def _report_flags(rows: Rows, old: Certificate, new: Certificate, looked_foreign: bool) -> None:
    """Whatever is in the calibration images becomes familiar, unless it is marked as foreign."""
    (before, _), (after, _) = old.rule.flags(rows), new.rule.flags(rows)
    foreign = rows.label == FOREIGN
    if foreign.any() and not new.terms.inspects:
        say(
            f"The new bundle flags {after[foreign].sum():,} of the {foreign.sum():,} images marked "
            f"as foreign, and the old one {before[foreign].sum():,}. An accepted one is wrong."
        )
    if looked_foreign and new.terms.inspects:
        warn(
            f"the new bundle passes {np.sum(before & ~after):,} images that the old one flagged. "
            "If the light or the camera has changed, `demur update` learns that, and this does not."
        )
    elif looked_foreign:
        warn(
            f"{'most' if before.mean() > 0.5 else 'many'} of these images look foreign to the "
            f"model, and the new bundle has learnt to accept {np.sum(before & ~after):,} that the "
            f"old one flagged. Mark any that are truly foreign, or move them into a folder named "
            f"{FOREIGN_LABEL}, and calibrate again. Or their kind will pass unflagged."
        )


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur calibrate", CalibrateOptions, calibrate, argv)
