"""`demur calibrate`: renews a bundle's promises on the user's own traffic. It needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field, JsonValue

from service.core.bundle import Bundle, check_destination, read_bundle, read_extras, write_bundle
from service.core.calibration import Calibration, Grid, Rows
from service.core.engine import concatenate
from service.core.errors import BundleError
from service.core.flags import Positional, run_command
from service.core.manifest import Manifest
from service.core.outputs import Outputs
from service.core.predictor import Predictor
from service.core.rates import Rates
from training.cache import Cache, default_folder
from training.data.samples import Sample, chunks, load_pixels
from training.data.sources import DataOptions
from training.data.traffic import Traffic, load_traffic
from training.evaluation.outcomes import Outcomes
from training.evaluation.summary import print_promises
from training.progress import say, track, warn

GRID_SHARE = 0.2  # Of the labelled images, to choose where the test of the error rate starts.


class CalibrateOptions(Rates, DataOptions):
    """Write a new bundle from an old one and a random sample of your traffic, with no refit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[Path, Positional] = Field(description="the old bundle's folder")
    data: str = Field(
        description="class folders, a CSV or a .npz; or a folder of unlabelled images"
    )
    out: Path = Field(description="the new bundle's folder")


def calibrate(options: CalibrateOptions) -> Path:
    if options.out.resolve() == options.model.resolve():
        raise BundleError(
            "--out must be another folder, so that you can go back to the old bundle."
        )
    check_destination(options.out)
    bundle = read_bundle(options.model)
    extras = read_extras(options.model, bundle.manifest)
    options.check_classes(bundle.manifest.classes)
    old = Predictor(bundle)
    cache = Cache(options.cache or default_folder())
    traffic = load_traffic(options, bundle.manifest.classes, options.seed, cache)

    outputs = _score(old, traffic.familiar)
    before = Outcomes.of(old.policy, outputs, traffic.labels)
    calibration = _renew(bundle.calibration, Rows.of(outputs, traffic.labels), traffic.labelled)
    renewed = Bundle(_describe(old, options, traffic, before), bundle.graph, calibration)
    new = Predictor(renewed, options)
    write_bundle(options.out, renewed, extras)

    after = Outcomes.of(new.policy, outputs, traffic.labels)
    sides = {"old ": (old.promises, before), "new ": (new.promises, after)}
    print_promises(renewed.manifest, f"On these {len(traffic.familiar):,} images", sides)
    _report_foreign(traffic, before, old, new)
    say(f"\nWrote {options.out}. Serve it with: demur serve --model {options.out}")
    return options.out


def _score(predictor: Predictor, samples: Sequence[Sample]) -> Outputs:
    rule = predictor.manifest.decode
    batches = track(chunks(samples, 16), f"Scoring {len(samples):,} images")
    return Outputs(**concatenate(vars(predictor.run(load_pixels(b, rule))) for b in batches))


def _renew(old: Calibration, rows: Rows, labelled: bool) -> Calibration:
    """The default error rate stays: it is the promise that the user has come to rely on."""
    if not labelled:
        return replace(old, rows=rows, earlier=old.labelled)
    used = round(GRID_SHARE * len(rows))
    grid = replace(Grid.of(rows[:used]), rows_used=used, default_error=old.grid.default_error)
    return Calibration(rows, grid, old.probes)


def _describe(
    old: Predictor, options: CalibrateOptions, traffic: Traffic, before: Outcomes
) -> Manifest:
    """The old caveats were about the old calibration images, and go with them."""
    record: JsonValue = {
        "from": old.id,
        "data": traffic.name,
        "images": len(traffic.familiar),
        "labelled": traffic.labelled,
    }
    caveats = []
    if _mostly_foreign(before):
        caveats.append(
            f"{before.ood.mean():.0%} of the calibration images looked foreign to {old.id}, and "
            "this bundle takes such images for familiar."
        )
    return old.manifest.model_copy(
        update={
            "name": options.out.resolve().name,
            "rates": options.over(old.manifest.rates),
            "caveats": caveats,
            "provenance": old.manifest.provenance | {"calibrated": record},
        }
    )


def _mostly_foreign(outcomes: Outcomes) -> bool:
    return bool(outcomes.ood.mean() > 0.5)


def _report_foreign(traffic: Traffic, before: Outcomes, old: Predictor, new: Predictor) -> None:
    if traffic.foreign:
        scores = _score(old, traffic.foreign).ood_score
        caught = [np.sum(scores > each.promises.ood_rate.threshold) for each in (old, new)]
        say(
            f"Of the {len(scores):,} images that you marked as foreign, the old bundle flags "
            f"{caught[0]:,} and the new one {caught[1]:,}. No promise covers them."
        )
    if _mostly_foreign(before):
        warn(
            "most of these images look foreign to the model, and the new bundle has learnt to "
            "accept them. Check that they are the right images; if so, a refit will serve better."
        )


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur calibrate", CalibrateOptions, calibrate, argv)
