"""`python -m training.fit`: from a classifier and labelled images to a bundle."""

if __name__ == "__main__":  # Ahead of the imports, so that the command can explain a missing extra.
    import sys

    from demur import cli

    cli.main(["fit", *sys.argv[1:]])
    sys.exit()

import os
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from pydantic import JsonValue

from demur.bundle.folder import REPORT, Bundle, check_destination, write_bundle
from demur.data.cache import Cache, default_folder
from demur.data.samples import Dataset
from demur.data.selection import (
    SEEN,
    SeenImages,
    select_out_of_fold,
    select_test,
)
from demur.data.sources import load_dataset
from demur.inference.devices import available_cores, require_cuda
from demur.inference.predictor import Predictor
from demur.options import run_command
from demur.promises.evidence import Rows
from demur.promises.risk_control import refuse_out_of_reach
from demur.terminal import say, warn
from demur.training.backbones.backbone import Backbone, FeatureExtractor, Pretrained
from demur.training.backbones.pretrained import load_backbone
from demur.training.backbones.scratch import own_preprocessing, train_backbone, trains_from_scratch
from demur.training.bundling import FirstFoldPredictor, certify, describe, export, extra_files
from demur.training.conversion import PrecisionLoss, convert, might_gain_from_int8
from demur.training.diagnosis import diagnose
from demur.training.dry_run import describe_fit
from demur.training.evaluation.assessment import FirstFold, assess, corrupted_images_in_fit
from demur.training.evaluation.metrics import balanced_accuracy, is_near_chance
from demur.training.evaluation.report import render
from demur.training.evaluation.results import Evaluation
from demur.training.evaluation.terminal import print_evaluation
from demur.training.explanation import gather_evidence
from demur.training.module.fitting import FittedHead, fit_head
from demur.training.module.multi_output import Recipe, choose_recipes
from demur.training.module.stored_features import FeatureStore
from demur.training.options import FitOptions
from demur.training.splits import Splits, split


def fit(
    options: FitOptions, dataset: Dataset | None = None, network: Pretrained | None = None
) -> Path:
    """A `dataset` or a `network` that is given takes the place of what `options` name."""
    out = options.out or _default_out(options)
    check_destination(out)
    if options.device == "cuda":
        require_cuda()
    make_repeatable(options.seed)
    cache = Cache(options.cache or default_folder())

    dataset = dataset or load_dataset(options, cache)
    given, splits = _backbone_and_splits(options, dataset, cache, network)
    if options.dry_run:
        own = given.preprocessing if given else own_preprocessing(options, dataset, splits.train)
        sheet = out.resolve().with_name(f"{out.resolve().name}-inputs.png")
        describe_fit(dataset, splits, own, given, cache, sheet)
    _check_limits(options, dataset, splits)
    if options.dry_run:
        return out
    backbone = given or train_backbone(options, dataset, splits.train, cache)
    say("Images: " + ", ".join(f"{n:,} {part}" for part, n in splits.sizes().items()) + ".")
    backbone, comparison = convert(backbone, options.precision, splits, cache)
    extract = FeatureStore(backbone, cache)
    recipes = choose_recipes(options, backbone, splits)
    fitted = fit_head(backbone, extract, splits, recipes, options.seed)
    _remark_on_width(fitted.recipe, len(backbone.classes))
    _warn_near_chance(fitted.validation)

    graph, calibration = export(backbone, fitted, extract, splits)
    provenance = _provenance(options, dataset.name, splits, backbone, fitted.recipe, comparison)
    manifest = describe(out.resolve().name, backbone, fitted, options, splits, provenance)
    name_of = dataset.name_of if options.thumbnails else None
    evidence = gather_evidence(backbone, fitted, extract, splits, name_of)
    bundle = Bundle(manifest, graph, calibration, evidence)
    extras = extra_files(backbone, fitted, extract, splits)
    extras[SEEN] = SeenImages.of(dataset, splits.test).to_bytes()
    diagnosis = diagnose(backbone, extract, fitted, dataset, splits, options.ood_rate)
    predictor = certify(out, bundle, extras, diagnosis.advice, options.device)
    evaluation = _evaluate(predictor, options, dataset, splits, fitted, extract)
    evaluation = evaluation.model_copy(update={"diagnosis": diagnosis})
    write_bundle(out, bundle, extras | {REPORT: render(evaluation).encode()})

    print_evaluation(evaluation)
    if options.precision == "fp32" and might_gain_from_int8(backbone):
        say("To serve it faster on a CPU, try --precision auto: it takes int8 if the answers hold.")
    say(f"\nWrote {out}, with the evidence in {REPORT}. Serve it with: demur serve --model {out}")
    return out


def _backbone_and_splits(
    options: FitOptions, dataset: Dataset, cache: Cache, network: Pretrained | None
) -> tuple[Backbone | None, Splits]:
    """One of ours has yet to learn from the split. A given one decides how to split."""
    if trains_from_scratch(options):
        options.check_classes(dataset.classes)
        return None, split(dataset, "trained_here", options.seed)
    backbone = load_backbone(options, dataset, cache, network)
    options.check_classes(backbone.classes)
    return backbone, split(dataset, backbone.exposure, options.seed)


def _check_limits(options: FitOptions, dataset: Dataset, splits: Splits) -> None:
    labels = [sample.label for sample in splits.calibration or splits.held_out]
    refuse_out_of_reach(options, labels, dataset.classes, len(dataset.samples))


def _default_out(options: FitOptions) -> Path:
    """Named after both data and backbone, so it is never a shipped bundle's folder."""
    name = f"{Path(options.data).resolve().stem}-{Path(options.backbone).name}"
    return Path("models") / re.sub(r"[^\w.-]+", "-", name.removesuffix(".onnx"))


def _remark_on_width(recipe: Recipe, classes: int) -> None:
    if recipe.width < classes:
        say(f"To keep the module small, each head has {recipe.width} units instead of {classes}.")


def _warn_near_chance(validation: Rows) -> None:
    accuracy = balanced_accuracy(validation.probabilities, validation.label)
    if is_near_chance(accuracy, 1 / validation.probabilities.shape[1]):
        warn(
            f"the validation accuracy, {accuracy:.0%} on the mean class, is near chance. "
            "Check the labels, --mean and --std, or give more images or --epochs."
        )


def _provenance(
    options: FitOptions,
    data: str,
    splits: Splits,
    backbone: Backbone,
    recipe: Recipe,
    comparison: PrecisionLoss | None,
) -> dict[str, JsonValue]:
    """Names only: a bundle holds no path of the machine that made it."""
    return {
        "demur": version("demur"),
        "data": data,
        "images": dict(splits.sizes()),
        "backbone": Path(options.backbone).name,
        "new_last_layer": backbone.needs_last_layer,
        "exposure": backbone.exposure,
        "mean": list(backbone.preprocessing.mean),
        "std": list(backbone.preprocessing.std),
        "channel_order": backbone.preprocessing.channel_order,
        "recipe": {"name": options.recipe, **vars(recipe)},
        "seed": options.seed,
        **({"against_fp32": vars(comparison)} if comparison else {}),
    }


def _evaluate(
    predictor: Predictor,
    options: FitOptions,
    dataset: Dataset,
    splits: Splits,
    fitted: FittedHead,
    extract: FeatureExtractor,
) -> Evaluation:
    count = options.corrupted_images
    if count is None:
        count = corrupted_images_in_fit(predictor.manifest.decode, len(dataset.samples))
    if splits.test:
        selection, first_fold = select_test(dataset, splits.test), None
    else:
        selection = select_out_of_fold(dataset, splits, fitted.held_out)
        first_fold = FirstFold(FirstFoldPredictor(predictor, fitted, extract), len(splits.folds[0]))
    return assess(
        predictor, selection, corrupted_images=count, seed=options.seed, first_fold=first_fold
    )


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur fit", FitOptions, fit, argv)


def make_repeatable(seed: int) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(min(torch.get_num_threads(), available_cores()))
    torch.manual_seed(seed)
