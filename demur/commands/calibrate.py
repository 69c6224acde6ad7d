"""`demur calibrate`: renews a bundle's promises on the user's own traffic. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import JsonValue

from demur.bundle.folder import (
    REPORT,
    Manifest,
    check_destination,
    read_bundle,
    read_extras,
    write_bundle,
)
from demur.data.cache import Cache, default_folder
from demur.data.samples import FOREIGN, Sample, chunks, load_pixels
from demur.data.selection import SEEN, SeenImages, Traffic, load_traffic
from demur.errors import DataError
from demur.inference.engine import concatenate
from demur.inference.predictor import Predictor
from demur.options import run_command
from demur.promises.evidence import UNLABELLED, Calibration, Rows, ThresholdGrid
from demur.promises.rates import Rates
from demur.promises.risk_control import derive_promises, refuse_out_of_reach
from demur.tensors import Integers, Outputs
from demur.terminal import say, track, warn
from demur.training.evaluation.metrics import balanced_accuracy, is_near_chance
from demur.training.evaluation.scores import Outcomes
from demur.training.evaluation.summary import share
from demur.training.evaluation.terminal import print_promises
from demur.training.options import CalibrateOptions


def calibrate(options: CalibrateOptions) -> Path:
    check_destination(options.out, made_from=options.model)
    bundle = read_bundle(options.model)
    extras = read_extras(options.model, bundle.manifest)
    options.check_classes(bundle.manifest.classes)
    old = Predictor(bundle, device=options.device)
    cache = Cache(options.cache or default_folder())
    seen = SeenImages.from_bytes(extras[SEEN]) if SEEN in extras else None
    traffic = load_traffic(options, bundle.manifest.classes, seen, cache)
    if traffic.labelled and not traffic.foreign:  # Foreign images count towards `max_defer`.
        labels = [sample.label for sample in traffic.familiar]
        for_grid = ThresholdGrid.part_size(len(labels))
        refuse_out_of_reach(options, labels, bundle.manifest.classes, len(labels), for_grid)

    outputs = _score(old, traffic.familiar)
    foreign = _score(old, traffic.foreign) if traffic.foreign else None
    _check_labels(outputs, traffic)
    before = Outcomes.of(old.policy, outputs, traffic.labels)
    caveats = _caveats(old, before)
    calibration = _renew(bundle.calibration, outputs, foreign, traffic)
    renewed = replace(
        bundle, manifest=_describe(old, options, traffic, caveats), calibration=calibration
    )
    new = Predictor(renewed, options, options.device)
    write_bundle(options.out, renewed, _still_true(extras, seen, traffic))

    after = Outcomes.of(new.policy, outputs, traffic.labels)
    sides = {"old ": (old, before), "new ": (new, after)}
    print_promises(f"On these {len(traffic.familiar):,} images", sides)
    if foreign is not None:
        _report_foreign(
            "old", before, Outcomes.of(old.policy, foreign, _no_labels(foreign)), traffic
        )
        _report_foreign(
            "new", after, Outcomes.of(new.policy, foreign, _no_labels(foreign)), traffic
        )
    if caveats:
        warn(
            f"{'most' if before.ood.mean() > 0.5 else 'many'} of these images look foreign to the "
            f"model, and the new bundle has learnt to accept {np.sum(before.ood & ~after.ood):,} "
            f"that the old one flagged. Move any that are truly foreign into a folder named "
            f"{FOREIGN} and calibrate again, or their kind will pass unflagged."
        )
    was, now = (each.promises.max_error for each in (old, new))
    if now.certified and now.rate > was.rate and not options.max_error:
        warn(f"max_error has risen from {was.rate:.2%} to {now.rate:.2%}. See --max-error.")
    if REPORT in extras:
        say(
            f"{REPORT} described the old thresholds, and is left out. For a new one, run "
            f"`demur evaluate {options.out} --data DATA` on other labelled images."
        )
    say(f"\nWrote {options.out}. Serve it with: demur serve --model {options.out}")
    return options.out


def _score(predictor: Predictor, samples: Sequence[Sample]) -> Outputs:
    rule = predictor.manifest.decode
    batches = track(chunks(samples, 16), f"Scoring {len(samples):,} images")
    return Outputs(**concatenate(vars(predictor.run(load_pixels(b, rule))) for b in batches))


def _no_labels(outputs: Outputs) -> Integers:
    return np.full(len(outputs.total), UNLABELLED)


def _check_labels(outputs: Outputs, traffic: Traffic) -> None:
    accuracy = balanced_accuracy(outputs.probabilities, traffic.labels)
    if traffic.labelled and is_near_chance(accuracy, 1 / outputs.probabilities.shape[1]):
        raise DataError(
            f"The model's accuracy on {traffic.name} is {accuracy:.1%}, near chance. Either the "
            "labels or the bundle are the wrong ones, or these images need a new fit."
        )


def _caveats(old: Predictor, before: Outcomes) -> list[str]:
    """Whatever is in the calibration images becomes familiar, foreign or not."""
    if before.ood.mean() <= min(0.5, 2 * old.promises.ood_rate.rate + 0.05):
        return []
    return [
        f"{before.ood.mean():.0%} of the calibration images looked foreign to {old.id}, and "
        "this bundle takes such images for familiar."
    ]


def _renew(
    old: Calibration, outputs: Outputs, foreign: Outputs | None, traffic: Traffic
) -> Calibration:
    """The default error rate stays: it is the promise that the user has come to rely on."""
    rows = Rows.of(outputs, traffic.labels)
    foreign_rows = None if foreign is None else Rows.of(foreign, _no_labels(foreign))
    if not traffic.labelled:
        return replace(old, rows=rows, earlier=old.labelled, foreign=foreign_rows)
    default = derive_promises(old, Rates()).max_error.rate
    grid = ThresholdGrid.from_part_of(rows, default)
    return Calibration(rows, grid, old.probes, foreign=foreign_rows)


def _describe(
    old: Predictor, options: CalibrateOptions, traffic: Traffic, caveats: list[str]
) -> Manifest:
    """The old caveats were about the old calibration images, and go with them."""
    record: JsonValue = {
        "from": old.id,
        "data": traffic.name,
        "images": len(traffic.familiar),
        "labelled": traffic.labelled,
    }
    return old.manifest.model_copy(
        update={
            "name": options.out.resolve().name,
            "rates": options.over(old.manifest.rates),
            "method": "split" if traffic.labelled else old.manifest.method,
            "caveats": caveats,
            "provenance": old.manifest.provenance | {"calibrated": record},
        }
    )


def _still_true(
    extras: Mapping[str, bytes], seen: SeenImages | None, traffic: Traffic
) -> dict[str, bytes]:
    """Without the old thresholds' report, and with the calibration images marked as seen."""
    kept = {name: content for name, content in extras.items() if name != REPORT}
    if seen:
        kept[SEEN] = seen.including(traffic.familiar).to_bytes()
    return kept


def _report_foreign(which: str, familiar: Outcomes, foreign: Outcomes, traffic: Traffic) -> None:
    """Only `max_defer` counts them; an accepted one is an error that no promise limits."""
    deferred = np.append(familiar.deferred, foreign.deferred)
    wrong = np.append(familiar.wrong, foreign.wrong)[~deferred]
    errors = f", and {share(wrong)} of the rest is wrong" if traffic.labelled else ""
    say(
        f"The {which} bundle flags {foreign.ood.sum():,} of the {len(foreign.ood):,} images marked "
        f"as foreign. Counting them, it defers {share(deferred)}{errors}."
    )


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur calibrate", CalibrateOptions, calibrate, argv)
