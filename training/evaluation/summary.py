"""The two tables that end a fit."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from scipy.special import softmax

from service.core.arrays import Integers
from service.core.bundle import Bundle
from service.core.decisions import Policy
from service.core.outputs import Outputs
from service.core.promises import SCOPE, Promises, shortfall
from training.evaluation.metrics import accuracy, brier, ece, nll


def print_summary(bundle: Bundle, promises: Promises, test: Outputs, labels: Integers) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_quality_table(test, labels, bundle.manifest.backbone_temperature))
    console.print(_promise_table(bundle, promises, test, labels))
    for name, promise in promises:
        if not promise.certified:
            reason = shortfall(promise, len(bundle.calibration.rows))
            console.print(f"{name} is not certified: {reason}.", soft_wrap=True)
    for sentence in (SCOPE, *bundle.manifest.caveats):
        console.print(sentence, soft_wrap=True)


def _quality_table(test: Outputs, labels: Integers, temperature: float) -> Table:
    logits = test.backbone_logits.astype(np.float64)
    table = _table(f"On {len(labels):,} test images", "Accuracy", "NLL", "Brier", "ECE")
    for name, probabilities in (
        ("Backbone", softmax(logits, axis=1)),
        ("Backbone, temperature scaled", softmax(logits / temperature, axis=1)),
        ("Demur", test.probabilities),
    ):
        scores = (f"{metric(probabilities, labels):.4f}" for metric in (nll, brier, ece))
        table.add_row(name, f"{accuracy(probabilities, labels):.2%}", *scores)
    return table


def _promise_table(bundle: Bundle, promises: Promises, test: Outputs, labels: Integers) -> Table:
    policy = Policy(promises, bundle.calibration.rows.ood_score)
    cases = [(policy.decide(test, row), label) for row, label in enumerate(labels)]
    flagged = [answer.ood for answer, _ in cases]
    wrong = [answer.index != label for answer, label in cases if not answer.defer]
    covered = [label in answer.prediction_set for answer, label in cases]
    table = _table("", "Promised", "Certified", "On test")
    for name, relation, promise, outcomes in (
        ("Flagged as foreign (ood_rate)", "≤", promises.ood_rate, flagged),
        ("Wrong, if not deferred (max_error)", "≤", promises.max_error, wrong),
        ("True class in the set (coverage)", "≥", promises.coverage, covered),
    ):
        certified = "yes" if promise.certified else "NO"
        table.add_row(name, f"{relation} {promise.rate:.2%}", certified, _share(outcomes))
    table.add_row("Deferred", "", "", _share([answer.defer for answer, _ in cases]))
    return table


def _table(subject: str, *columns: str) -> Table:
    table = Table(subject, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _share(outcomes: list[bool]) -> str:
    return f"{np.mean(outcomes):.2%}" if outcomes else "none"
