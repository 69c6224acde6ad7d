"""The whole evaluation of a predictor, one call for each part of the result."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from service.core.arrays import Pixels
from service.core.images import DecodeRule
from service.core.predictor import Predictor
from training.data.samples import Sample, label_indices
from training.evaluation.bootstrap import RESAMPLES
from training.evaluation.cifar_c import read_cifar_c
from training.evaluation.detection import tell_apart
from training.evaluation.examples import pick_examples
from training.evaluation.handling import try_handling
from training.evaluation.metrics import ece_floor, is_near_chance, mean_over_classes
from training.evaluation.nonsense import blank_images, noise_images
from training.evaluation.outcomes import rare_class_remarks
from training.evaluation.quality import by_class, compare, deferral, draw_metrics, reliability
from training.evaluation.results import Evaluation, ForeignResult, Images
from training.evaluation.robustness import CELLS, Corrupted, generate, withstand
from training.evaluation.scores import Scores, batch_size, decoded, score
from training.evaluation.selection import Selection
from training.evaluation.shares import check_promises

FEWEST_CORRUPTED = 20


def assess(
    predictor: Predictor,
    selection: Selection,
    foreign: Mapping[str, Sequence[Sample]] | None = None,
    *,
    corrupted_images: int | None = None,
    cifar_c: Path | None = None,
    examples: int = 0,
    seed: int = 0,
) -> Evaluation:
    manifest, samples = predictor.manifest, selection.samples
    rule, labels = manifest.decode, label_indices(samples, manifest.classes)
    corrupted = _corrupted(predictor, selection, corrupted_images, cifar_c, seed)
    clean = score(predictor, decoded(samples, rule, f"Scoring {len(samples):,} images"), labels)
    return Evaluation(
        model=predictor.id,
        provenance=manifest.provenance,
        backbone_temperature=manifest.backbone_temperature,
        seed=seed,
        resamples=RESAMPLES,
        images=_describe(selection, clean, len(manifest.classes)),
        caveats=[
            *predictor.promises.shortfalls(),
            *rare_class_remarks(manifest.classes, predictor.promises, clean.outcomes),
            *manifest.caveats,
        ],
        promises=check_promises(predictor, clean.outcomes),
        quality=compare(draw_metrics(clean, seed), len(clean)),
        ece_floor=ece_floor(clean.grades["demur"]),
        reliability={model: reliability(grades) for model, grades in clean.grades.items()},
        deferral=deferral(clean),
        classes=by_class(clean, manifest.classes),
        foreign=list(_foreign(predictor, clean, foreign or {}, seed)),
        handling=try_handling(predictor, samples[: 10 * affordable(rule)], labels, clean),
        corruptions=withstand(predictor, corrupted, seed) if corrupted else None,
        examples=pick_examples(selection, clean, manifest, examples) if examples else None,
    )


def affordable(rule: DecodeRule) -> int:
    """How many images a side experiment gets: 200 small ones, down to 40 of 224×224."""
    return max(FEWEST_CORRUPTED, min(200, 2**21 // (rule.width * rule.height) // 10 * 10))


def affordable_in_fit(rule: DecodeRule, images: int) -> int:
    """Corrupted copies add at most half to the images that a fit runs, or are left out."""
    count = min(affordable(rule), images // (2 * CELLS))
    return count if count >= FEWEST_CORRUPTED else 0


def _corrupted(
    predictor: Predictor, selection: Selection, count: int | None, cifar_c: Path | None, seed: int
) -> Corrupted | None:
    manifest = predictor.manifest
    if count == 0:
        return None
    if cifar_c:
        return read_cifar_c(cifar_c, manifest, selection, count)
    samples = selection.samples[: count or affordable(manifest.decode)]
    return generate(samples, label_indices(samples, manifest.classes), manifest.decode, seed)


def _describe(selection: Selection, clean: Scores, classes: int) -> Images:
    doubts = list(selection.doubts)
    accuracy = mean_over_classes(clean.grades["demur"].right, clean.outcomes.labels)
    if is_near_chance(accuracy, 1 / classes):
        doubts.append(
            f"The accuracy, {accuracy:.0%} on the mean class, is near chance. Check that these "
            "are the right labels and the right bundle."
        )
    return Images(
        data=selection.dataset.name,
        count=len(clean),
        explanation=selection.explanation,
        doubts=doubts,
    )


def _foreign(
    predictor: Predictor, clean: Scores, given: Mapping[str, Sequence[Sample]], seed: int
) -> Iterator[ForeignResult]:
    rule = predictor.manifest.decode
    for name, samples in given.items():
        batches = decoded(samples, rule, f"Scoring {len(samples):,} foreign images")
        yield tell_apart(name, clean, score(predictor, batches), seed)
    for name, make in (("blank", blank_images), ("noise", noise_images)):
        images = make(affordable(rule), rule, np.random.default_rng(seed))
        scores = score(predictor, _stacked(images, batch_size(rule)))
        yield tell_apart(name, clean, scores, seed, built_in=True)


def _stacked(images: Iterator[Pixels], size: int) -> Iterator[Pixels]:
    while batch := list(islice(images, size)):
        yield np.stack(batch)
