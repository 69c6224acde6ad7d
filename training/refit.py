"""From a backbone and divided images to a bundle: all that `fit` and `update` have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import JsonValue

from demur.bundle.folder import FEATURES, WEIGHTS, Bundle, Manifest
from demur.data.samples import Sample, load_pixels, spread
from demur.data.seen import OUT_OF_FOLD, OutOfFoldAnswers
from demur.data.selection import decoded, history_of
from demur.images.decoding import to_pixels
from demur.inference.explanation import ExplanationData
from demur.promises.evidence import Calibration, Probes, Rows, ThresholdGrid
from demur.promises.renewal import CertifyOn, choose_rows
from demur.promises.terms import Terms
from demur.tensors import Outputs
from demur.terminal import say
from demur.training.backbones.backbone import Backbone, weights_file
from demur.training.corruptions import TUNING_KINDS
from demur.training.explanation import explanation_data
from demur.training.graph.export import check_fused, fuse
from demur.training.module.fitting import FittedHead, fit_head
from demur.training.module.head import outputs_of
from demur.training.module.multi_output import choose_recipes
from demur.training.module.ood import COMPONENTS
from demur.training.module.stored_features import FeatureStore, FitSettings, store_features
from demur.training.options import HeadOptions
from demur.training.splits import Splits


class Refitted(NamedTuple):
    bundle: Bundle
    extras: dict[str, bytes]  # The weights, and what `update`, `evaluate` and `compare` need.
    fitted: FittedHead


@dataclass(frozen=True)
class Refit:
    backbone: Backbone
    extract: FeatureStore
    splits: Splits
    head: HeadOptions
    seed: int
    examples: Sequence[Sample]  # With pixels, on which the exported graph is checked.
    name_of: Callable[[Sample], str] | None = None  # For a bundle that keeps thumbnails.
    # An update's:
    given: frozenset[bytes] | None = None  # The digests of its new images.
    certify_on: CertifyOn = "auto"
    explanation: ExplanationData | None = None
    left_out: int = 0  # Training images that the earlier fit could not store.

    def run(self, name: str, terms: Terms, provenance: dict[str, JsonValue]) -> Refitted:
        backbone, extract, splits = self.backbone, self.extract, self.splits
        recipes = choose_recipes(self.head, backbone, splits)
        fitted = fit_head(backbone, extract, splits, recipes, self.seed)
        graph, probes = self._export(fitted)
        outputs = self._score(fitted, graph)
        calibration, terms = self._calibrate(fitted, outputs, terms)
        recipe: JsonValue = {"name": self.head.recipe, **vars(fitted.recipe)}
        manifest = Manifest(
            **{field: getattr(terms, field) for field in Terms.model_fields},
            name=name,
            members=[*(f"head_{m + 1}" for m in range(fitted.recipe.heads)), "backbone"],
            ood_components=COMPONENTS,
            decode=backbone.preprocessing.rule,
            max_batch=backbone.max_batch,
            precision=backbone.precision,
            backbone_temperature=fitted.backbone_temperature,
            fitted_corruptions=list(TUNING_KINDS) if fitted.recipe.corrupted_copies else [],
            provenance=provenance | {"images": dict(splits.sizes()), "recipe": recipe},
        )
        explanation = explanation_data(backbone, extract, splits, self.name_of, self.explanation)
        bundle = Bundle(manifest, graph, calibration, probes, explanation)
        return Refitted(bundle, backbone.weights | self._extras(fitted, outputs), fitted)

    def _export(self, fitted: FittedHead) -> tuple[bytes, Probes]:
        """The probes are smooth random patterns: a bundle holds none of the user's images."""
        say("Exporting the fused graph…")
        backbone, rule = self.backbone, self.backbone.preprocessing.rule
        graph, checked = fuse(backbone.graph, fitted.head), spread(self.examples, 32)
        expected = vars(outputs_of(fitted.head, *self.extract(checked).taps))
        engine = backbone.engine(graph, backbone.max_batch)
        check_fused(engine, load_pixels(checked, rule), expected, backbone.precision)
        coarse = np.random.default_rng(0).integers(0, 256, (3, 6, 6, 3), np.uint8)
        pixels = np.stack([to_pixels(Image.fromarray(pattern), rule) for pattern in coarse])
        outputs = Outputs(**engine.run(pixels))
        return graph, Probes(pixels, outputs.probabilities, outputs.ood_score)

    def _score(self, fitted: FittedHead, graph: bytes) -> Outputs:
        """The served graph scores a split's images, and a fold's the head that left it out."""
        backbone, splits, parts = self.backbone, self.splits, [fitted.held_out]
        if not splits.folds:
            engine, rule = (
                backbone.engine(graph, backbone.fitting_batch),
                backbone.preprocessing.rule,
            )
            batches = decoded(splits.calibration, rule, "Scoring the calibration images")
            parts = [Outputs(**engine.run(pixels)) for pixels in batches]
        if splits.unclassed:  # No fold has learnt from them.
            parts.append(outputs_of(fitted.head, *self.extract(splits.unclassed).taps))
        return Outputs.join(parts)

    def _calibrate(
        self, fitted: FittedHead, outputs: Outputs, terms: Terms
    ) -> tuple[Calibration, Terms]:
        backbone, splits = self.backbone, self.splits
        samples = splits.calibrating + splits.unclassed
        order = np.random.default_rng(self.seed).permutation(len(samples))
        scored = Rows.of(outputs, history_of(samples, backbone.classes))[order]
        is_new = np.array([self.given is None or samples[i].digest in self.given for i in order])
        images = history_of(splits.train + samples, backbone.classes)
        terms = terms.model_copy(update={"method": splits.method})
        rows, terms = choose_rows(
            scored, images, terms, self.certify_on, is_new, backbone.added_classes
        )
        if not splits.folds:
            return Calibration(rows, ThresholdGrid.of(fitted.validation)), terms
        # The confidences of the thesis's recipe do not say how often it errs.
        plan = ThresholdGrid.expected_of if fitted.recipe.calibrated else ThresholdGrid.from_part_of
        return Calibration(rows, plan(rows)), terms

    def _extras(self, fitted: FittedHead, outputs: Outputs) -> dict[str, bytes]:
        backbone, splits = self.backbone, self.splits
        settings = FitSettings(
            heads=fitted.recipe.heads,
            recipe=self.head.recipe,
            corrupted_copies=fitted.recipe.corrupted_copies,
            exposure=backbone.exposure,
            needs_last_layer=backbone.needs_last_layer,
            penultimate=backbone.penultimate,
            widths=self.extract.widths,
            left_out=self.left_out,
            added_classes=backbone.added_classes,
        )
        files = {
            WEIGHTS: weights_file(fitted.head.state_dict()),
            FEATURES: store_features(self.extract, splits, settings),
        }
        if splits.folds:
            answered = splits.held_out + splits.unclassed
            files[OUT_OF_FOLD] = OutOfFoldAnswers.of(answered, outputs).to_bytes()
        return files
