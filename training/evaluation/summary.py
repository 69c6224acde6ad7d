"""The tables that end a fit or a calibration."""

from collections.abc import Mapping, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from scipy.special import softmax

from service.core.arrays import Integers
from service.core.manifest import Manifest
from service.core.outputs import Outputs
from service.core.promises import SCOPE, Promise, Promises
from training.evaluation.metrics import accuracy, brier, ece, nll
from training.evaluation.outcomes import Outcomes, share, title

Side = tuple[Promises, Outcomes]

_RARE_SHOWN = 5


def print_quality(test: Outputs, labels: Integers, temperature: float) -> None:
    logits = test.backbone_logits.astype(np.float64)
    table = _table(f"On {len(labels):,} test images", "Accuracy", "NLL", "Brier", "ECE")
    for name, probabilities in (
        ("Backbone", softmax(logits, axis=1)),
        ("Backbone, temperature scaled", softmax(logits / temperature, axis=1)),
        ("Demur", test.probabilities),
    ):
        scores = (f"{metric(probabilities, labels):.4f}" for metric in (nll, brier, ece))
        table.add_row(name, f"{accuracy(probabilities, labels):.2%}", *scores)
    _console().print(table)


def print_promises(manifest: Manifest, subject: str, sides: Mapping[str, Side]) -> None:
    """What each side promises beside what it does. The remarks below are about the last."""
    console = _console()
    console.print(_promise_table(manifest.classes, subject, sides))
    promises, outcomes = list(sides.values())[-1]
    rare = _rare_class_remarks(manifest.classes, promises, outcomes)
    for sentence in (*promises.shortfalls(), *rare, SCOPE, *manifest.caveats):
        console.print(sentence, soft_wrap=True)


def _promise_table(classes: Sequence[str], subject: str, sides: Mapping[str, Side]) -> Table:
    headings = (f"{side}{what}".capitalize() for side in sides for what in ("promise", "measured"))
    table = _table(subject, *headings)
    made = [{(name, label): p for name, label, p in each.each()} for each, _ in sides.values()]
    for name, label in dict.fromkeys(
        [*(key for side in made for key in side), ("max_defer", None)]
    ):
        index = None if label is None else classes.index(label)
        cells = []
        for promised, (_, outcomes) in zip(made, sides.values(), strict=True):
            cells += [
                _stated(name, promised.get((name, label))),
                share(outcomes.events(name, index)),
            ]
        table.add_row(title(name, label), *cells)
    return table


def _stated(name: str, promise: Promise | None) -> str:
    if promise is None:
        return ""
    limit = f"{'≥' if name.endswith('coverage') else '≤'} {promise.rate:.2%}"
    return limit if promise.certified else "not certified"


def _rare_class_remarks(
    classes: Sequence[str], promises: Promises, outcomes: Outcomes
) -> list[str]:
    """A pooled promise can hold while most of a rare class gets through."""
    remarks = []
    for index in outcomes.rare_classes(len(classes)):
        missed = outcomes.events("max_miss", index)
        if classes[index] not in promises.max_miss:
            remarks.append(
                f"{classes[index]!r} is rare and has no limit of its own: {missed.sum()} of its "
                f"{len(missed)} images ({missed.mean():.0%}) got through under another label. "
                "--max-miss CLASS=RATE sets one."
            )
    return remarks[:_RARE_SHOWN]


def _table(subject: str, *columns: str) -> Table:
    table = Table(subject, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)
