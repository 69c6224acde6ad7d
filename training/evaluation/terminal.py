"""An evaluation, or a bundle's promises, as tables and sentences in the terminal."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from demur.images.files import printable
from demur.inference.predictor import Predictor
from demur.promises.rates import scope
from demur.promises.risk_control import as_flag
from demur.training.evaluation.metrics import Metric
from demur.training.evaluation.results import Diagnosis, Evaluation
from demur.training.evaluation.scores import Outcomes, rare_class_remarks
from demur.training.evaluation.summary import (
    METRICS,
    MODEL_NAMES,
    accepted_classes,
    advice,
    cost_and_gain,
    counted,
    figure,
    headline,
    other_findings,
    percent,
    share,
    stated,
    title,
)

Side = tuple[Predictor, Outcomes]

_NAMES_PRINTED = 5


def print_evaluation(evaluation: Evaluation) -> None:
    console, images = new_console(), evaluation.images
    console.print(f"\n{cost_and_gain(evaluation)}", style="bold", soft_wrap=True)
    if evaluation.accept_only:
        console.print(printable(accepted_classes(evaluation)), soft_wrap=True)
    table = new_table("With", "Go to a person", "Wrong, of the rest")
    for other in evaluation.other_rates:
        cells = (
            (counted(other.deferred), counted(other.wrong))
            if other.deferred
            else ("not certifiable", "")
        )
        table.add_row(printable(as_flag(other.name, other.label, other.rate)), *cells)
    table.caption = "On the calibration images."
    if evaluation.other_rates:
        console.print(table)

    metrics: list[Metric] = ["accuracy", "nll", "brier", "ece"]
    subject = f"On {images.count:,} {'out-of-fold' if images.out_of_fold else 'test'} images"
    table = new_table(subject, *(METRICS[metric] for metric in metrics))
    for model, name in MODEL_NAMES.items():
        figures = (figure(evaluation.quality[metric][model].value, metric) for metric in metrics)
        table.add_row(name, *figures)
    console.print(table)

    table = new_table("On the same images", "Promise", "Measured")
    for check in evaluation.promises:
        table.add_row(
            title(check.name, check.label), stated(check.name, check), counted(check.measured)
        )
    if all(check.name != "max_defer" for check in evaluation.promises):
        table.add_row(title("max_defer", None), "", counted(evaluation.deferral.deferred))
    console.print(table)
    verdict = headline(evaluation)
    for sentence in (
        f"{verdict.lead} {verdict.sentence}".strip(),
        *evaluation.caveats,
        f"Method: {evaluation.method}. {scope(evaluation.method)}",
        *(f"{finding.lead}: {finding.sentence}" for finding in other_findings(evaluation)),
        *images.explanation,
        *images.doubts,
        *advice(evaluation),
        *(_images_to_check(evaluation.diagnosis) if evaluation.diagnosis else ()),
    ):
        console.print(printable(sentence), soft_wrap=True)


def _images_to_check(diagnosis: Diagnosis) -> Iterator[str]:
    lists = {
        "Likely label errors": [
            f"{each.name}: labelled {each.label!r}, looks like {each.predicted!r} "
            f"({percent(each.confidence)})"
            for each in diagnosis.label_errors
        ],
        "Near-duplicates, which flatter every figure unless they are one group": [
            f"{one} and {other}" for one, other in diagnosis.near_duplicates
        ],
    }
    for heading, lines in lists.items():
        if lines:
            yield f"{heading}{' (the report has more)' * (len(lines) > _NAMES_PRINTED)}:"
            yield from (f"  {line}" for line in lines[:_NAMES_PRINTED])


def print_promises(subject: str, sides: Mapping[str, Side]) -> None:
    """What each side promises beside what it does. The remarks below are about the last."""
    console = new_console()
    predictor, outcomes = list(sides.values())[-1]
    console.print(_promise_table(predictor.manifest.classes, subject, sides))
    for sentence in (
        *predictor.caveats,
        *rare_class_remarks(predictor, outcomes),
        scope(predictor.manifest.method),
    ):
        console.print(sentence, soft_wrap=True)


def _promise_table(classes: Sequence[str], subject: str, sides: Mapping[str, Side]) -> Table:
    headings = (f"{side}{what}".capitalize() for side in sides for what in ("promise", "measured"))
    table = new_table(subject, *headings)
    made = [
        {(name, label): p for name, label, p in each.promises.each()} for each, _ in sides.values()
    ]
    for name, label in dict.fromkeys(
        [*(key for side in made for key in side), ("max_defer", None)]
    ):
        index = None if label is None else classes.index(label)
        cells = []
        for promised, (_, outcomes) in zip(made, sides.values(), strict=True):
            cells += [
                stated(name, promised.get((name, label))),
                share(outcomes.events(name, index)).replace(" (", "\n("),
            ]
        table.add_row(title(name, label), *cells)
    return table


def new_table(subject: str, *columns: str) -> Table:
    table = Table(subject, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def new_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)
