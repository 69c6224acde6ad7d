"""From good parts and any defects to a bundle: what `fit` and `update` share in an inspection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, JsonValue

from demur.bundle.folder import FEATURES, Bundle, Manifest
from demur.data.cache import Cache
from demur.data.samples import (
    Dataset,
    Sample,
    flatten,
    group_shots,
    labels_of,
    load_pixels,
    natural_order,
    spread,
)
from demur.data.seen import OUT_OF_FOLD, OutOfFoldAnswers
from demur.errors import DataError
from demur.promises.evidence import Calibration, Probes, ThresholdGrid
from demur.promises.renewal import CertifyOn
from demur.promises.terms import Terms
from demur.tensors import ANOMALY_MAP, OUTPUT_NAMES, Outputs, from_npz, to_npz
from demur.terminal import say
from demur.training.backbones.backbone import Backbone
from demur.training.graph.export import check_fused, fuse
from demur.training.inspection.head import COMPONENTS, InspectionHead, fit_head
from demur.training.inspection.patches import PatchStore
from demur.training.inspection.scorer import Fold, fit_scorer
from demur.training.module.stored_features import StoredSample, sample_arrays, stored_samples
from demur.training.refit import certifying_rows, probes_of
from demur.training.splits import MIN_OBJECTS, Exposure, Splits, split_again

MIN_DEFECTS = 5  # Different ones, before they teach.
MAX_IMAGES = 5000  # More add little to a bank of fixed size.
MAX_STORED_BYTES = 256 * 2**20


class PatchSettings(BaseModel, frozen=True):
    """What an update must do as the fit did."""

    heads: int
    exposure: Exposure
    widths: list[int]  # Of the layers.
    left_out: int = 0  # Images past `MAX_STORED_BYTES`.


@dataclass(frozen=True)
class StoredPatches:
    """An inspection's `features.npz`."""

    settings: PatchSettings
    samples: list[StoredSample]
    rows: dict[bytes, Any]  # The records of a `PatchStore`, by digest.

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        samples = stored_samples(arrays := from_npz(data))
        rows = dict(zip((sample.digest for sample in samples), arrays["patches"], strict=True))
        return cls(PatchSettings.model_validate_json(str(arrays["settings"])), samples, rows)


def split_parts(samples: list[Sample], good: str, seed: int) -> tuple[Splits, list[str]]:
    """All are cross-fitted. Also gives the classes, which are the kinds too once they teach."""
    defects = [each for each in samples if each.has_class([good]) and each.label != good]
    classes = [good, *natural_order({each.label for each in defects})]
    splits = split_again(samples, classes, seed)
    if (parts := sum(each.label == good for each in splits.held_out)) < MIN_OBJECTS:
        raise DataError(
            f"There are {parts} distinct good parts, and an inspection needs {MIN_OBJECTS}. Shots "
            "of one group count once, and deferred captures not at all."
        )
    different = len(group_shots(Dataset("", defects))[0])
    if 0 < different < MIN_DEFECTS:
        say(f"Defects teach once there are {MIN_DEFECTS}. Until then, these {different} are kept.")
    return splits, classes if different >= MIN_DEFECTS else [good]


class Refitted(NamedTuple):
    bundle: Bundle
    extras: dict[str, bytes]
    held_out: Outputs  # For `Splits.held_out`, each by a fold that never saw it.


@dataclass(frozen=True)
class InspectionRefit:
    backbone: Backbone
    settings: PatchSettings
    splits: Splits
    cache: Cache
    seed: int
    examples: Sequence[Sample]  # With pixels, on which the exported graph is checked.
    # An update's:
    earlier: StoredPatches | None = None
    given: frozenset[bytes] | None = None
    certify_on: CertifyOn = "auto"

    def run(self, name: str, terms: Terms, provenance: dict[str, JsonValue]) -> Refitted:
        backbone, splits, classes = self.backbone, self.splits, terms.classes
        store = PatchStore(backbone, self.cache, self.earlier.rows if self.earlier else {})
        ranked = self._ranked(classes[0])
        folds = self._folds(set(ranked), classes[0])
        samples = flatten([fold.good + fold.defects for fold in folds])
        store.extract(ranked)

        say("Scoring the patches…")
        torch.manual_seed(self.seed)
        scorer, scores = fit_scorer(folds, store, self.settings.widths, classes)
        labels = torch.from_numpy(labels_of(samples, classes))
        own = torch.tensor([k for k, f in enumerate(folds) for _ in f.good + f.defects])
        head, outputs = fit_head(
            scorer, scores, labels, own, self.settings.heads, backbone.asked_device
        )
        row_of = {sample: row for row, sample in enumerate(samples)}
        held_out = outputs[[row_of[sample] for sample in splits.held_out]]
        # Nobody could tell what these show, so no fold has learnt from them.
        skipped = [head(each.reshape(1, *store.shape))[:-1] for each in store(splits.unclassed)]
        outputs = Outputs.join([held_out, *(Outputs(*(x.numpy() for x in y)) for y in skipped)])
        rows, terms = certifying_rows(
            outputs, splits, terms, self.seed, self.given, self.certify_on
        )

        graph, probes = self._export(head, store)
        heads = [f"head_{m + 1}" for m in range(self.settings.heads)]
        counts: JsonValue = {
            "good": sum(len(f.good) for f in folds),
            "defects": sum(len(f.defects) for f in folds),
        }
        manifest = Manifest(
            **{field: getattr(terms, field) for field in Terms.model_fields},
            name=name,
            members=[*heads, "logistic"] if head.folds else ["good parts"],
            ood_components=COMPONENTS[: 1 + bool(head.folds)],
            decode=backbone.preprocessing.rule,
            max_batch=backbone.max_batch,
            precision=backbone.precision,
            backbone_temperature=1,
            provenance=provenance | {"images": counts},
        )
        answers = OutOfFoldAnswers.of(splits.held_out + splits.unclassed, outputs)
        extras = {FEATURES: self._stored(ranked, store), OUT_OF_FOLD: answers.to_bytes()}
        calibration = Calibration(rows, ThresholdGrid.expected_of(rows))
        return Refitted(Bundle(manifest, graph, calibration, probes), extras, held_out)

    def _ranked(self, good: str) -> list[Sample]:
        """The images that are used, those that an update can least spare first.

        Defects take turns with the good parts that calibrate, the latest of each first.
        """
        splits, calibrating = self.splits, {*self.splits.held_out, *self.splits.unclassed}
        every = splits.cross_fitted + splits.unclassed + splits.train
        every.sort(key=lambda sample: (sample not in calibrating, -sample.time))
        sides = ([s for s in every if (s.label == good) == side] for side in (True, False))
        turn = {sample: at for side in sides for at, sample in enumerate(side)}
        if spare := sum(at >= MAX_IMAGES for at in turn.values()):
            say(f"Leaving out {spare:,} images: {MAX_IMAGES:,} good parts, or defects, are enough.")
        return sorted((each for each in every if turn[each] < MAX_IMAGES), key=turn.__getitem__)

    def _folds(self, used: set[Sample], good: str) -> list[Fold]:
        """Images that only teach get a fold too: the members learn from out-of-fold scores."""
        teach = sorted(group_shots(Dataset("", self.splits.train))[0], key=lambda s: s[0].label)
        count = len(self.splits.folds)
        folds = [Fold([], []) for _ in range(count)]
        for k, fold in enumerate(folds):
            for sample in filter(
                used.__contains__, flatten(self.splits.folds[k] + teach[k::count])
            ):
                (fold.good if sample.label == good else fold.defects).append(sample)
        return folds

    def _export(self, head: InspectionHead, store: PatchStore) -> tuple[bytes, Probes]:
        say("Exporting the fused graph…")
        backbone, names = self.backbone, [*OUTPUT_NAMES, ANOMALY_MAP]
        graph, rule = fuse(backbone.graph, head, names), backbone.preprocessing.rule
        pixels = load_pixels(spread(self.examples, 2), rule)
        expected = head(torch.from_numpy(store.engine.run(pixels)["features"]))
        engine = backbone.engine(graph, backbone.max_batch)
        arrays = {name: each.numpy() for name, each in zip(names, expected, strict=True)}
        check_fused(engine, pixels, arrays, backbone.precision)
        return graph, probes_of(engine, rule)

    def _stored(self, ranked: list[Sample], store: PatchStore) -> bytes:
        kept = ranked[: max(4 * MIN_OBJECTS, MAX_STORED_BYTES // store.record.itemsize)]
        left_out = self.settings.left_out + len(ranked) - len(kept)
        settings = self.settings.model_copy(update={"left_out": left_out})
        arrays = sample_arrays(kept, self.splits.train, settings)
        patches = np.fromiter(store.records(kept), store.record, len(kept))
        return to_npz(arrays | {"patches": patches}, compressed=False)
