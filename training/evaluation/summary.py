"""The tables that end a fit, an evaluation or a calibration."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from service.core.manifest import Manifest
from service.core.promises import SCOPE, Promises
from training.evaluation.findings import headline, other_findings
from training.evaluation.metrics import Metric
from training.evaluation.outcomes import Outcomes, rare_class_remarks, share, title
from training.evaluation.results import Evaluation
from training.evaluation.wording import METRICS, MODEL_NAMES, figure, percent, stated

Side = tuple[Promises, Outcomes]


def print_evaluation(evaluation: Evaluation) -> None:
    console, images = _console(), evaluation.images
    metrics: list[Metric] = ["accuracy", "nll", "brier", "ece"]
    table = _table(f"On {images.count:,} test images", *(METRICS[metric] for metric in metrics))
    for model, name in MODEL_NAMES.items():
        cells = (figure(evaluation.quality[metric][model].value, metric) for metric in metrics)
        table.add_row(name, *cells)
    console.print(table)

    table = _table("On the same images", "Promise", "Measured")
    for check in evaluation.promises:
        measured = percent(check.measured.value) if check.measured else "n/a"
        table.add_row(title(check.name, check.label), stated(check.name, check), measured)
    if all(check.name != "max_defer" for check in evaluation.promises):
        table.add_row(title("max_defer", None), "", percent(evaluation.deferral.deferred.value))
    console.print(table)
    verdict = headline(evaluation)
    for sentence in (
        f"{verdict.lead} {verdict.sentence}".strip(),
        *evaluation.caveats,
        SCOPE,
        *(f"{finding.lead}: {finding.sentence}" for finding in other_findings(evaluation)),
        *images.explanation,
        *images.doubts,
    ):
        console.print(sentence, soft_wrap=True)


def print_promises(manifest: Manifest, subject: str, sides: Mapping[str, Side]) -> None:
    """What each side promises beside what it does. The remarks below are about the last."""
    console = _console()
    console.print(_promise_table(manifest.classes, subject, sides))
    promises, outcomes = list(sides.values())[-1]
    rare = rare_class_remarks(manifest.classes, promises, outcomes)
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
                stated(name, promised.get((name, label))),
                share(outcomes.events(name, index)),
            ]
        table.add_row(title(name, label), *cells)
    return table


def _table(subject: str, *columns: str) -> Table:
    table = Table(subject, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)
