"""Accuracy and calibration on corrupted images: each kind and severity alone, and then averaged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from service.core.arrays import Integers, Pixels
from service.core.images import DecodeRule
from service.core.predictor import Predictor
from training.data.corruptions import KINDS, SEVERITIES, corrupt
from training.data.samples import Sample, chunks, load_pixels
from training.evaluation.metrics import ece_floor
from training.evaluation.quality import Draws, compare, draw_metrics
from training.evaluation.results import CorruptionGroup, Corruptions, Figures, Level
from training.evaluation.scores import Scores, batch_size, join
from training.progress import track

CELLS = len(KINDS) * len(SEVERITIES)


class Batch(NamedTuple):
    kind: str
    severity: int
    pixels: Pixels
    labels: Integers


@dataclass(frozen=True)
class Corrupted:
    """Every kind and severity shows the same images in the same order."""

    batches: Iterable[Batch]
    published: bool = False
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Cell:
    kind: str
    severity: int
    scores: Scores
    draws: Draws


def generate(samples: Sequence[Sample], labels: Integers, rule: DecodeRule, seed: int) -> Corrupted:
    def batches() -> Iterator[Batch]:
        steps = chunks(range(len(samples)), min(64, batch_size(rule)))
        for rows in track(steps, f"Scoring {CELLS * len(samples):,} corrupted copies"):
            pixels = load_pixels([samples[row] for row in rows], rule)
            for kind, severity in product(KINDS, SEVERITIES):
                damaged = corrupt(pixels, kind, severity, (seed << 32) + rows[0])
                yield Batch(kind, severity, damaged, labels[list(rows)])

    return Corrupted(batches())


def withstand(predictor: Predictor, corrupted: Corrupted, seed: int) -> Corruptions:
    parts = defaultdict(list)
    for kind, severity, pixels, labels in corrupted.batches:
        parts[kind, severity].append(replace(Scores.of(predictor, pixels, labels), detectors={}))
    cells = []
    for kind, severity in list(parts):
        scores = join(parts.pop((kind, severity)))
        # One seed draws the same images in every cell, as their copies are not independent.
        cells.append(_Cell(kind, severity, scores, draw_metrics(scores, seed)))
    fitted = predictor.manifest.fitted_corruptions
    return Corruptions(
        published=corrupted.published,
        images=len(cells[0].scores),
        doubts=corrupted.doubts,
        unseen=_group([cell for cell in cells if cell.kind not in fitted]),
        fitted=_group([cell for cell in cells if cell.kind in fitted]),
        cells={
            kind: {cell.severity: _level([cell]) for cell in each}
            for kind, each in _by_kind(cells).items()
        },
    )


def _group(cells: Sequence[_Cell]) -> CorruptionGroup | None:
    if not cells:
        return None
    return CorruptionGroup(
        quality=compare(_mean_draws(cells), len(cells[0].scores)),
        overall=_level(cells),
        by_severity={s: _level([cell for cell in cells if cell.severity == s]) for s in SEVERITIES},
        by_kind={kind: _level(each) for kind, each in _by_kind(cells).items()},
    )


def _by_kind(cells: Sequence[_Cell]) -> Mapping[str, list[_Cell]]:
    kinds = defaultdict(list)
    for cell in cells:
        kinds[cell.kind].append(cell)
    return kinds


def _mean_draws(cells: Sequence[_Cell]) -> Draws:
    return {key: np.mean([cell.draws[key] for cell in cells], axis=0) for key in cells[0].draws}


def _level(cells: Sequence[_Cell]) -> Level:
    figures: Figures = defaultdict(dict)
    for (model, metric), draws in _mean_draws(cells).items():
        figures[model][metric] = float(draws[0])
    outcomes = [cell.scores.outcomes for cell in cells]
    return Level(
        figures=figures,
        flagged=float(np.mean([each.ood for each in outcomes])),
        deferred=float(np.mean([each.deferred for each in outcomes])),
        wrong_and_accepted=float(np.mean([each.wrong & ~each.deferred for each in outcomes])),
        ece_floor=float(np.mean([ece_floor(cell.scores.grades["demur"]) for cell in cells])),
    )
