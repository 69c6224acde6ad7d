"""`demur fit` for an inspection: from good parts, and perhaps a few defects, to a bundle."""

from pathlib import Path

import torch
from pydantic import JsonValue

from demur.bundle.folder import REPORT, write_bundle
from demur.data.cache import Cache
from demur.data.samples import Dataset, flatten, group_shots, load_pixels, spread
from demur.data.seen import SEEN, SeenImages
from demur.data.selection import one_each, traffic_since
from demur.errors import ExportError
from demur.inference.engine import Engine
from demur.promises.rates import Rates
from demur.promises.terms import Terms
from demur.terminal import say, warn
from demur.training.backbones.backbone import Backbone, Pretrained
from demur.training.conversion import int8_if_faster, lowered
from demur.training.dry_run import describe_inspection
from demur.training.evaluation.inspection import assess_inspection
from demur.training.evaluation.report import render
from demur.training.evaluation.selection import OUT_OF_FOLD, OWN, Selection
from demur.training.evaluation.terminal import print_evaluation
from demur.training.inspection.patches import patch_backbone, plan_network
from demur.training.inspection.refit import InspectionRefit, PatchSettings, split_parts
from demur.training.module.multi_output import USUAL_HEADS
from demur.training.options import FitOptions
from demur.training.refit import certified, check_limits, provenance_of
from demur.training.splits import Splits

EXAMPLES = 8  # Of each sort, in the report of a fit with thumbnails.

# How far rounding moves a patch, as a share of its distance to the nearest of another good part.
HARMLESS_ROUNDING, MOST_ROUNDING = 0.25, 1.0
_TRIAL_IMAGES = 8


def fit_inspection(
    options: FitOptions, dataset: Dataset, given: Pretrained | None, out: Path, cache: Cache
) -> None:
    good = str(dataset.good)
    network, preprocessing, exposure = plan_network(options, dataset, given)
    dataset = dataset.with_origins(False, all_new=exposure == "unseen", dated=False)
    train, validation, test = map(flatten, group_shots(dataset))
    learnt = (train + validation) or test
    test = test if train + validation else []
    splits, classes = split_parts(learnt + dataset.unclassed, good, options.seed)
    terms = Terms(
        classes=classes, inspects=True, rates=options.over(Rates()), since=traffic_since(dataset)
    )
    terms.check(options)
    if options.dry_run:
        describe_inspection(dataset, splits, test, preprocessing, out)
    check_limits(options, dataset, splits)
    if options.dry_run:
        return

    backbone, widths = patch_backbone(network, preprocessing, dataset, exposure, options.device)
    del network
    backbone, rounding = _convert(backbone, options, splits, good)
    heads = USUAL_HEADS if options.heads == "auto" else options.heads
    settings = PatchSettings(heads=heads, exposure=exposure, widths=widths)
    refit = InspectionRefit(backbone, settings, splits, cache, options.seed, learnt)
    provenance = provenance_of(options, dataset.name, backbone) | rounding
    bundle, extras, held_out = refit.run(out.resolve().name, terms, provenance)
    extras[SEEN] = SeenImages.of(dataset, test).to_bytes()
    predictor = certified(bundle, extras, options, out)

    told = [OUT_OF_FOLD.format(len(splits.held_out))]
    selection = Selection(dataset, splits.held_out, told, out_of_fold=held_out)
    if samples := one_each(test):
        selection = Selection(dataset, samples, [OWN.format(len(samples))])
    evaluation = assess_inspection(
        predictor, selection, EXAMPLES * options.thumbnails, options.seed
    )
    write_bundle(out, bundle, extras | {REPORT: render(evaluation).encode()})
    print_evaluation(evaluation)


def _convert(
    backbone: Backbone, options: FitOptions, splits: Splits, good: str
) -> tuple[Backbone, dict[str, JsonValue]]:
    """There may be no defect to lose, so a precision is judged by how far it moves the patches."""
    if options.precision == "fp32":
        return backbone, {}
    if options.precision != "auto":
        converted = lowered(backbone, options.precision, splits)
    elif faster := int8_if_faster(backbone, splits):
        converted, _ = faster
    else:
        return backbone, {}
    samples = spread([each for each in splits.held_out if each.label == good], _TRIAL_IMAGES)
    pixels = load_pixels(samples, backbone.preprocessing.rule)
    before, after = (
        torch.from_numpy(
            Engine(each.graph.SerializeToString(), "cpu", 1).run(pixels)["features"]
        ).flatten(1, 2)
        for each in (backbone, converted)
    )
    usual = torch.cdist(before, before.roll(1, dims=0)).amin(dim=2).mean().clamp(min=1e-6)
    share = float((after - before).norm(dim=2).mean() / usual)
    sentence = f"{converted.precision} moves a patch {share:.0%} as far as good parts differ"
    if share <= HARMLESS_ROUNDING:
        say(f"Taking it: {sentence}.")
    elif options.precision == "auto":
        say(f"Keeping fp32: {sentence}.")
        return backbone, {}
    elif share <= MOST_ROUNDING:
        warn(f"{sentence}, which may hide faint defects. Check it with `demur compare`.")
    else:
        raise ExportError(f"{sentence}, which would hide defects. Leave --precision out.")
    return converted, {"against_fp32": {"rounding": share}}
