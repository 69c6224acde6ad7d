"""`demur update`: refits a bundle from its stored features and new labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper
from pydantic import ConfigDict, Field, JsonValue
from scipy.stats import fisher_exact, ks_2samp

from demur.bundle.folder import (
    REPORT,
    Bundle,
    BundlePath,
    check_destination,
    read_bundle,
    read_extras,
    read_manifest,
    write_bundle,
)
from demur.data.cache import Cache, default_folder
from demur.data.captures import LabelledDataOptions, read_labelled
from demur.data.samples import FOREIGN, NO_LABEL, Dataset, Sample, natural_order
from demur.data.selection import MIN_IMAGES, SEEN, SeenImages, hashes, pixel_hashes
from demur.data.sources import check_classes, list_classes
from demur.errors import BundleError, DataError
from demur.inference.explanation import Evidence
from demur.options import Positional, run_command
from demur.promises.evidence import Rows
from demur.promises.rates import Rates
from demur.promises.risk_control import derive_promises
from demur.service.review.capture import is_capture_folder
from demur.tensors import BATCH, Mask
from demur.terminal import say, warn
from demur.training.backbones.backbone import Backbone
from demur.training.bundling import certify, describe, export, extra_files, out_of_fold_grid
from demur.training.evaluation.scores import Outcomes
from demur.training.evaluation.summary import looser_promises, share
from demur.training.evaluation.terminal import print_promises
from demur.training.explanation import gather_evidence
from demur.training.fit import make_repeatable
from demur.training.graph import editing
from demur.training.graph.surgery import TAPS, Preprocessing
from demur.training.module.fitting import fit_head
from demur.training.module.multi_output import choose_recipes
from demur.training.module.stored_features import FEATURES, FeatureStore, StoredFeatures
from demur.training.options import FitOptions
from demur.training.splits import MIN_OBJECTS, Splits, split_again

SIGNIFICANCE = 0.01  # Of each sign that the audit is unlike the earlier images.
FEW_FOR_A_CLASS = 20

_ON_THE_NEW_ALONE = (
    "Only the new images set the thresholds. Label more of them, or give `demur update` a looser "
    "rate. If the earlier images are still like your traffic, --certify-on all counts them too."
)


class UpdateOptions(Rates, LabelledDataOptions):
    """Refit a bundle with new labels, new classes included. It needs none of the old images."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[BundlePath, Positional] = Field(description="the old bundle's folder")
    out: Path = Field(description="the new bundle's folder")
    certify_on: Literal["auto", "new", "all"] = Field(
        "auto",
        description="the images that set the thresholds; auto takes the new ones alone if they "
        "are an audit that differs from the earlier images",
    )

    def stated_bit_depth(self) -> int:
        return read_manifest(self.model).decode.bit_depth


def update(options: UpdateOptions) -> Path:
    check_destination(options.out, made_from=options.model)
    old = read_bundle(options.model)
    extras = read_extras(options.model, old.manifest)
    stored, seen = _remembered(options.model, extras)
    make_repeatable(options.seed)
    cache = Cache(options.cache or default_folder())

    given = read_labelled(options, cache)
    dataset, recent = _merge(stored, given, old.manifest.classes)
    backbone = replace(_backbone(old, stored, dataset), asked_device=options.device)
    options.check_classes(backbone.classes)
    splits = split_again(dataset, recent, options.seed)
    if len(splits.held_out) < MIN_OBJECTS:
        raise DataError(f"Only {len(splits.held_out)} images are left that can set thresholds.")
    extract = FeatureStore(backbone, cache)
    kept = np.repeat([True, not backbone.needs_last_layer, True], stored.settings.widths)
    extract.rows.update({digest: row[kept] for digest, row in stored.rows.items()})
    as_before = FitOptions(
        heads=stored.settings.heads,
        recipe=stored.settings.recipe,
        no_corrupted_copies=not stored.settings.corrupted_copies,
    )
    recipes = choose_recipes(as_before, backbone, splits)
    fitted = fit_head(backbone, extract, splits, recipes, options.seed)

    examples = [replace(sample, label=backbone.classes[0]) for sample in given.samples]
    graph, calibration = export(backbone, fitted, extract, splits, examples)
    is_recent = np.array([any(s in recent for s in shots) for f in splits.folds for shots in f])
    certifying = _certifying(options, fitted.validation, is_recent)
    rows = fitted.validation[certifying]
    calibration = replace(calibration, rows=rows, grid=out_of_fold_grid(rows, fitted.recipe))
    splits = replace(splits, caveats=_caveats(old, backbone, rows, is_recent[certifying]))
    provenance = _provenance(old, given, splits)
    rates = options.over(old.manifest.rates)
    manifest = describe(options.out.resolve().name, backbone, fitted, rates, splits, provenance)
    earlier = Evidence.from_bytes(old.explanation) if old.explanation else None
    name_of = dataset.name_of if earlier and len(earlier.names) else None
    evidence = gather_evidence(backbone, fitted, extract, splits, name_of, earlier)
    bundle = Bundle(manifest, graph, calibration, evidence)
    extras.pop(REPORT, None)
    extras |= extra_files(backbone, fitted, extract, splits, stored.settings.left_out)
    extras[SEEN] = SeenImages(seen.used | hashes(dataset.samples), seen.test).to_bytes()
    advice = [] if certifying.all() else [_ON_THE_NEW_ALONE]
    predictor = certify(options.out, bundle, extras, advice, options.device)
    write_bundle(options.out, bundle, extras)

    outcomes = Outcomes.of(predictor.policy, fitted.held_out, fitted.validation.label)
    print_promises(f"On {len(rows):,} images, out of fold", {"": (predictor, outcomes[certifying])})
    promised = derive_promises(old.calibration, Rates(), old.manifest.classes, old.manifest.rates)
    for warning in looser_promises(promised, predictor.promises):
        warn(warning)
    say(
        f"\nRight, out of fold: {share(~outcomes.wrong[~is_recent])} of the earlier images, and "
        f"{share(~outcomes.wrong[is_recent])} of the new.\nWrote {options.out}. Before you serve "
        f"it: demur compare {options.model} {options.out} --data {options.data}"
    )
    return options.out


def _remembered(folder: Path, extras: dict[str, bytes]) -> tuple[StoredFeatures, SeenImages]:
    if FEATURES not in extras or SEEN not in extras:
        raise BundleError(
            f"{folder} has no stored features ({FEATURES} and {SEEN}). Run `demur fit` once more, "
            "on the old images and the new together: its bundle can be updated from then on. "
            "Without the old images, `demur calibrate` can still renew the thresholds."
        )
    stored, seen = StoredFeatures.from_bytes(extras[FEATURES]), SeenImages.from_bytes(extras[SEEN])
    if stored.settings.left_out:
        warn(f"{stored.settings.left_out:,} of the fit's images were too many to store.")
    if seen.recalibrated:
        warn(
            "the thresholds from `demur calibrate` are replaced. Give its labelled images here too."
        )
    return stored, seen


def _merge(
    stored: StoredFeatures, given: Dataset, classes: Sequence[str]
) -> tuple[Dataset, set[Sample]]:
    """All the images, and those of them that are a fair part of the `given` ones.

    One that is stored already takes its new label, and keeps its part.
    """
    if loose := sum(sample.label == NO_LABEL for sample in given.samples):
        raise DataError(
            f"{loose:,} images of {given.name} have no label. Use class folders or a CSV."
        )
    if given.test:
        say(f"Leaving out the {len(given.test):,} test images, which `demur compare` will use.")
    # Of two captures of one image, the audit's comes last and stays.
    ordered = sorted(given.train + given.validation, key=lambda sample: not sample.was_deferred)
    new = {sample.digest: sample for sample in ordered}

    def is_foreign(sample: Sample) -> bool:
        return sample.label.lower() == FOREIGN and sample.label not in classes

    def relabelled(samples: Sequence[Sample]) -> list[Sample]:
        return [replace(s, label=new[s.digest].label) if s.digest in new else s for s in samples]

    if foreign := sum(map(is_foreign, new.values())):
        say(f"Leaving out {foreign:,} foreign images: they teach no class.")
    if foreign == len(new):
        raise DataError(f"{given.name} has no labelled image to learn from.")
    added = [
        replace(sample, group_keys=sample.group_keys | {*pixel_hashes(sample)})
        for sample in new.values()
        if sample.digest not in stored.rows
    ]
    train, held_out = (
        [sample for sample in part if not is_foreign(sample)]
        for part in (relabelled(stored.train), relabelled(stored.held_out) + added)
    )
    recent = {s for s in held_out if s.digest in new and not new[s.digest].was_deferred}
    merged = Dataset(given.name, train, held_out)
    check_classes(merged)
    list_classes(merged)
    return merged, recent


def _backbone(old: Bundle, stored: StoredFeatures, dataset: Dataset) -> Backbone:
    """Cut from the served graph, so that it gives the very features that are stored."""
    manifest, settings = old.manifest, stored.settings
    counts = Counter(sample.label for sample in dataset.samples)
    added = natural_order(counts.keys() - set(manifest.classes))
    for name in added:
        remark = f" Under {FEW_FOR_A_CLASS}, it will often be missed." * (
            counts[name] < FEW_FOR_A_CLASS
        )
        say(f"New class: {name!r}, with {counts[name]:,} images.{remark}")
    if added and not settings.needs_last_layer:
        if absent := [name for name in manifest.classes if name not in counts]:
            raise DataError(
                f"A new class needs a new last layer, and that needs images of {absent[:5]} too."
            )
        say("The backbone's own last layer does not know that, and gives way to a new one.")

    model = onnx.load_from_string(old.graph)
    features, logits, early = settings.widths
    if not logits:  # The served graph has lost them, and nothing reads them.
        model.graph.node.append(helper.make_node("Identity", ["early"], ["logits"]))
    widths = zip(TAPS, (features, logits or early, early), strict=True)
    taps = [helper.make_tensor_value_info(n, TensorProto.FLOAT, [BATCH, w]) for n, w in widths]
    editing.replace(model.graph.output, taps)
    editing.prune(model.graph)
    return Backbone(
        graph=model,
        preprocessing=Preprocessing(manifest.decode, [0], [1]),  # The graph normalises.
        classes=[*manifest.classes, *added],
        weights={},
        exposure=settings.exposure,
        max_batch=manifest.max_batch,
        needs_last_layer=settings.needs_last_layer or bool(added),
        precision=manifest.precision,
        penultimate=settings.penultimate,
        added_classes=(*settings.added_classes, *added),
    )


def _certifying(options: UpdateOptions, rows: Rows, is_recent: Mask) -> Mask:
    """An audit is a sample of today's traffic. Where that has changed, no other image is."""
    enough = is_recent.sum() >= MIN_IMAGES
    if options.certify_on == "new" and not enough:
        raise DataError(
            f"--certify-on new needs {MIN_IMAGES} images that were not picked for being deferred, "
            f"and there are {is_recent.sum()}."
        )
    is_audit = options.certify_on == "auto" and is_capture_folder(Path(options.data).expanduser())
    if is_audit and enough and differ(rows[is_recent], rows[~is_recent]):
        say("The audit images are unlike the earlier ones, so they alone set the thresholds.")
        return is_recent
    return is_recent if options.certify_on == "new" else np.ones_like(is_recent)


def differ(new: Rows, earlier: Rows) -> bool:
    if not len(earlier):
        return False
    errors = [[int(rows.wrong.sum()), int((~rows.wrong).sum())] for rows in (new, earlier)]
    chances = (
        fisher_exact(np.array(errors)).pvalue,
        ks_2samp(new.ood_score, earlier.ood_score, method="asymp").pvalue,
        ks_2samp(new.confidence, earlier.confidence, method="asymp").pvalue,
    )
    return bool(min(chances) < SIGNIFICANCE)


def _caveats(old: Bundle, backbone: Backbone, rows: Rows, is_recent: Mask) -> list[str]:
    caveats = []
    if not is_recent.all():
        caveats = [each for each in old.manifest.caveats if not each.startswith("The promises ")]
        caveats.append(
            f"The promises rest on {np.sum(~is_recent):,} earlier images and {is_recent.sum():,} "
            "new ones, and hold for traffic in that mix."
        )
    added = range(len(old.manifest.classes), len(backbone.classes))
    if untested := [backbone.classes[index] for index in added if index not in rows.label]:
        caveats.append(f"The promises say nothing of {untested[:5]}: no audit image showed them.")
    return caveats


def _provenance(old: Bundle, given: Dataset, splits: Splits) -> dict[str, JsonValue]:
    kept = {key: value for key, value in old.manifest.provenance.items() if key != "calibrated"}
    record: JsonValue = {
        "from": old.manifest.name,
        "data": given.name,
        "images": len(given.samples),
    }
    return kept | {"images": dict(splits.sizes()), "updated": record}


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur update", UpdateOptions, update, argv)
