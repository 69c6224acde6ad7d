"""The thesis's tables. OOD columns give the AUROC of the entropy, then of Demur's own score."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.thesis.rotation import draw_rotation, rotations
from benchmarks.thesis.trial import Judged, Trial
from demur.data.arrays import array_samples
from demur.data.samples import Dataset, Sample, load_pixels, spread
from demur.tensors import Floats, Integers
from demur.training.backbones.backbone import Features
from demur.training.corruptions import KINDS, SEVERITIES, TUNING_KINDS, corrupt
from demur.training.evaluation.metrics import accuracy, ece, nll
from demur.training.options import FitOptions

SEEDS = range(5)
MNIST_HEADS = (3, 5, 7, 10, 13, 15)
CIFAR_HEADS = (10,)
FOREIGN_IMAGES = 2000
ENSEMBLE = f"Ensemble of {len(SEEDS)} LeNets"

Foreign = Mapping[str, Sequence[Sample]]
Row = dict[str, float]  # By column.

_TEST, _TURNED = "test", "turned"


def on_mnist(dataset: Dataset, foreign: Foreign, figure: Path) -> None:
    six = next(sample for sample in dataset.test if sample.label == "6")
    runs: defaultdict[str, list[dict[str, Judged]]] = defaultdict(list)
    for seed in SEEDS:
        trial = Trial(dataset, FitOptions(backbone="lenet5", seed=seed))
        sets = _extract_sets(trial, dataset.test, foreign)
        sets[_TURNED] = trial.extract(rotations(six, trial.backbone.preprocessing.rule))
        for name, method in trial.methods(MNIST_HEADS).items():
            runs[name].append({key: method(images) for key, images in sets.items()})
    runs[ENSEMBLE] = [{key: _average([run[key] for run in runs["Backbone"]]) for key in sets}]

    labels = sets[_TEST].labels.numpy()
    _print_table({name: [_row(run, labels, foreign) for run in runs[name]] for name in runs})
    shown = ("Backbone", "As published, 5 heads", ENSEMBLE, "Demur")
    draw_rotation({name: runs[name][0][_TURNED].probabilities for name in shown}, figure)


def on_cifar(dataset: Dataset, foreign: Foreign, backbone: str, epochs: int, count: int) -> None:
    trial = Trial(dataset, FitOptions(backbone=backbone, epochs=epochs))
    sets = _extract_sets(trial, trial.splits.test, foreign)
    corrupted = _extract_corrupted(trial, trial.splits.test[:count])
    table = {}
    for name, method in trial.methods(CIFAR_HEADS).items():
        run = {key: method(images) for key, images in sets.items()}
        cells = [_quality(method(images), images.labels.numpy()) for images in corrupted]
        means = {f"{key}, corrupted": float(np.mean([c[key] for c in cells])) for key in cells[0]}
        table[name] = [_row(run, sets[_TEST].labels.numpy(), foreign) | means]
    _print_table(table)


def _extract_sets(trial: Trial, test: Sequence[Sample], foreign: Foreign) -> dict[str, Features]:
    sets = {_TEST: trial.extract(test)}
    any_class = trial.backbone.classes[0]
    for name, samples in foreign.items():
        chosen = spread(samples, FOREIGN_IMAGES)
        sets[name] = trial.extract([replace(sample, label=any_class) for sample in chosen])
    return sets


def _extract_corrupted(trial: Trial, samples: Sequence[Sample]) -> list[Features]:
    """At each severity of each kind that no fit sees."""
    pixels = load_pixels(samples, trial.backbone.preprocessing.rule)
    labels = [sample.label for sample in samples]
    cells = product((kind for kind in KINDS if kind not in TUNING_KINDS), SEVERITIES)
    return [trial.extract(array_samples(corrupt(pixels, *cell), labels)) for cell in cells]


def _average(members: Sequence[Judged]) -> Judged:
    return Judged(np.mean([member.probabilities for member in members], axis=0))


def _row(run: Mapping[str, Judged], labels: Integers, foreign: Foreign) -> Row:
    familiar = run[_TEST]
    row = _quality(familiar, labels)
    for name in foreign:
        row[name] = _auroc(familiar.entropy, run[name].entropy)
    for name in foreign:
        if familiar.ood_score is not None and (score := run[name].ood_score) is not None:
            row[f"{name}, `ood_score`"] = _auroc(familiar.ood_score, score)
    return row


def _quality(judged: Judged, labels: Integers) -> Row:
    return {
        "Accuracy": 100 * accuracy(judged.probabilities, labels),
        "NLL": nll(judged.probabilities, labels),
        "ECE": ece(judged.probabilities, labels),
    }


def _auroc(familiar: Floats, foreign: Floats) -> float:
    is_foreign = np.arange(len(familiar) + len(foreign)) >= len(familiar)
    return 100 * float(roc_auc_score(is_foreign, np.concatenate([familiar, foreign])))


def _print_table(table: Mapping[str, Sequence[Row]]) -> None:
    """Several runs give their mean and standard deviation."""

    def cell(runs: Sequence[Row], column: str) -> str:
        values = [run[column] for run in runs if column in run]
        digits = 4 if column.startswith(("NLL", "ECE")) else 2
        deviation = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
        return f"{np.mean(values):.{digits}f}{deviation}" if values else ""

    columns = list(table["Demur"][0])
    print(f"| | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, runs in table.items():
        print(f"| {name} | {' | '.join(cell(runs, column) for column in columns)} |", flush=True)
