"""Turns a backbone and a fitted head into a bundle, with thresholds set on the served graph."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import JsonValue

from demur.bundle.folder import Bundle, Manifest, write_bundle
from demur.data.samples import Sample, chunks, label_indices, load_pixels, spread
from demur.data.selection import OUT_OF_FOLD, OutOfFoldAnswers
from demur.errors import PromiseError
from demur.images.decoding import DecodeRule, to_pixels
from demur.inference.devices import DeviceChoice
from demur.inference.engine import Engine, concatenate
from demur.inference.predictor import Predictor
from demur.promises.evidence import Calibration, Probes, Rows, ThresholdGrid
from demur.promises.rates import Rates
from demur.tensors import Outputs, Pixels
from demur.terminal import say, track
from demur.training.backbones.backbone import Backbone, FeatureExtractor, weights_file
from demur.training.corruptions import TUNING_KINDS
from demur.training.graph.export import check_fused, fuse
from demur.training.module.fitting import FittedHead
from demur.training.module.head import UncertaintyHead, outputs_of
from demur.training.module.multi_output import Recipe
from demur.training.module.ood import COMPONENTS
from demur.training.module.stored_features import (
    FEATURES,
    FeatureStore,
    FitSettings,
    store_features,
)
from demur.training.splits import Splits

# How `module.safetensors` spells the head's attributes.
_STORED_NAMES = {
    "folds.0": "evidence",
    "folds.": "evidence_",
    "scorers": "senses",
    "ood_components": "novelty",
    "corruption": "damage",
    "calibrator": "judgement",
    "normaliser": "surprise",
}


def export(
    backbone: Backbone,
    fitted: FittedHead,
    extract: FeatureExtractor,
    splits: Splits,
    examples: Sequence[Sample] = (),
) -> tuple[bytes, Calibration]:
    """The fused graph, checked against torch on the `examples`, and its calibration scores."""
    say("Exporting the fused graph…")
    rule = backbone.preprocessing.rule
    graph = fuse(backbone.graph, fitted.head)
    checked = spread(examples or splits.held_out, 32)
    expected = outputs_of(fitted.head, *extract(checked).taps)
    pixels = load_pixels(checked, rule)
    check_fused(
        backbone.engine(graph, backbone.max_batch),
        pixels,
        vars(expected),
        backbone.precision,
    )
    engine = backbone.engine(graph, backbone.fitting_batch)
    if splits.folds:
        rows, grid = fitted.validation, out_of_fold_grid(fitted.validation, fitted.recipe)
    else:
        rows = _score(engine, backbone, splits.calibration)
        grid = ThresholdGrid.of(fitted.validation)
    return graph, Calibration(rows, grid, _probes(engine, rule))


def out_of_fold_grid(rows: Rows, recipe: Recipe) -> ThresholdGrid:
    if recipe.calibrated:
        return ThresholdGrid.expected_of(rows)
    default_error = ThresholdGrid.of(rows).default_error  # Its confidences do not say how it errs.
    return replace(ThresholdGrid.from_part_of(rows, default_error), cross_fitted=True)


def describe(
    name: str,
    backbone: Backbone,
    fitted: FittedHead,
    rates: Rates,
    splits: Splits,
    provenance: dict[str, JsonValue],
) -> Manifest:
    heads = [f"head_{m + 1}" for m in range(fitted.recipe.heads)]
    return Manifest(
        name=name,
        classes=backbone.classes,
        members=[*heads, "backbone"],
        ood_components=COMPONENTS,
        decode=backbone.preprocessing.rule,
        max_batch=backbone.max_batch,
        precision=backbone.precision,
        backbone_temperature=fitted.backbone_temperature,
        fitted_corruptions=list(TUNING_KINDS) if fitted.recipe.corrupted_copies else [],
        rates=rates.over(Rates()),
        method=splits.method,
        caveats=splits.caveats,
        provenance=provenance,
    )


def extra_files(
    backbone: Backbone,
    fitted: FittedHead,
    extract: FeatureStore,
    splits: Splits,
    left_out: int = 0,
) -> dict[str, bytes]:
    """The weights, and what `demur update`, `evaluate` and `compare` need."""
    attribute = re.compile(rf"\b({'|'.join(map(re.escape, _STORED_NAMES))})\b")
    weights = {
        attribute.sub(lambda match: _STORED_NAMES[match[0]], name): tensor
        for name, tensor in fitted.head.state_dict().items()
    }
    settings = FitSettings(
        heads=fitted.recipe.heads,
        recipe="default" if fitted.recipe.calibrated else "thesis",
        corrupted_copies=fitted.recipe.corrupted_copies,
        exposure=backbone.exposure,
        needs_last_layer=backbone.needs_last_layer,
        penultimate=backbone.penultimate,
        widths=extract.widths,
        left_out=left_out,
        added_classes=backbone.added_classes,
    )
    files = {
        "module.safetensors": weights_file(weights),
        FEATURES: store_features(extract, splits, settings),
    }
    if splits.folds:
        files[OUT_OF_FOLD] = OutOfFoldAnswers.of(splits.held_out, fitted.held_out).to_bytes()
    return backbone.weights | files


def certify(
    folder: Path,
    bundle: Bundle,
    extras: Mapping[str, bytes],
    advice: Sequence[str],
    device: DeviceChoice,
) -> Predictor:
    """If a rate is refused, the work is kept beside `folder`, which stays as it was."""
    try:
        return Predictor(bundle, bundle.manifest.rates, device)
    except PromiseError as error:
        kept = folder.resolve().with_name(f"{folder.resolve().name}-default-rates")
        manifest = bundle.manifest.model_copy(update={"rates": Rates()})
        write_bundle(kept, replace(bundle, manifest=manifest), extras)
        remark = f"The fit is kept in {kept}: `demur serve` takes other rates with no refit."
        raise PromiseError("\n".join([str(error), *advice, remark])) from error


def _score(engine: Engine, backbone: Backbone, samples: Sequence[Sample]) -> Rows:
    rule = backbone.preprocessing.rule
    batches = track(chunks(samples), "Scoring the calibration images")
    outputs = Outputs(**concatenate(engine.run(load_pixels(batch, rule)) for batch in batches))
    return Rows.of(outputs, label_indices(samples, backbone.classes))


def _probes(engine: Engine, rule: DecodeRule) -> Probes:
    """Smooth random patterns: a bundle holds none of the user's images."""
    coarse = np.random.default_rng(0).integers(0, 256, (3, 6, 6, 3), np.uint8)
    pixels = np.stack([to_pixels(Image.fromarray(pattern), rule) for pattern in coarse])
    outputs = Outputs(**engine.run(pixels))
    return Probes(pixels, outputs.probabilities, outputs.ood_score)


class FirstFoldPredictor(Predictor):
    """The served thresholds on the first fold alone, to which that fold's images are still new."""

    def __init__(self, served: Predictor, fitted: FittedHead, extract: FeatureExtractor) -> None:
        vars(self).update(vars(served))
        self._head = UncertaintyHead([*fitted.head.folds][:1], fitted.head.calibrator).eval()
        self._extract = extract

    def run(self, pixels: Pixels) -> Outputs:
        return outputs_of(self._head, *self._extract.taps(np.ascontiguousarray(pixels)))
