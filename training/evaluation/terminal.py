"""An evaluation as tables and sentences in the terminal."""

from collections.abc import Iterator

from demur.images.files import printable
from demur.promises.risk_control import as_flag
from demur.promises.standing import counted, percent, stated, title
from demur.promises.terms import scope
from demur.terminal import new_table, show
from demur.training.evaluation.metrics import Metric
from demur.training.evaluation.results import Diagnosis, Evaluation, InspectionEvaluation
from demur.training.evaluation.summary import (
    METRICS,
    MODEL_NAMES,
    accepted_classes,
    advice,
    cost_and_gain,
    figure,
    headline,
    interval,
    other_findings,
)

_NAMES_PRINTED = 5


def print_evaluation(evaluation: Evaluation | InspectionEvaluation) -> None:
    if isinstance(evaluation, InspectionEvaluation):
        _print_inspection(evaluation)
    else:
        _print_classifier(evaluation)


def _print_inspection(evaluation: InspectionEvaluation) -> None:
    show("", *evaluation.summary)
    table = new_table("With", "Good parts sent to a person", "Defects that pass")
    for other in evaluation.other_limits:
        limit = printable(as_flag(other.name, other.label, other.rate))
        table.add_row(limit, counted(other.good_deferred), counted(other.escaped))
    table.caption = "Other limits that can be certified, on the calibration images."
    kinds = new_table("Kind of defect", "Pass")
    for kind, passed in evaluation.kinds.items():
        kinds.add_row(printable(kind), counted(passed))
    show(*(each for each in (table, kinds) if each.rows))
    if auroc := evaluation.auroc:
        show(f"AUROC: {figure(auroc.value, 'auroc')} ({interval(auroc, 'auroc')}).")
    show(
        *evaluation.caveats,
        f"Method: {evaluation.method}. {scope(evaluation.method, inspects=True)}",
        *evaluation.images.explanation,
        *evaluation.images.doubts,
    )


def _print_classifier(evaluation: Evaluation) -> None:
    images = evaluation.images
    show("", cost_and_gain(evaluation), *filter(None, [accepted_classes(evaluation)]))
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
        show(table)

    metrics: list[Metric] = ["accuracy", "nll", "brier", "ece"]
    subject = f"On {images.count:,} {'out-of-fold' if images.out_of_fold else 'test'} images"
    table = new_table(subject, *(METRICS[metric] for metric in metrics))
    for model, name in MODEL_NAMES.items():
        figures = (figure(evaluation.quality[metric][model].value, metric) for metric in metrics)
        table.add_row(name, *figures)
    show(table)

    table = new_table("On the same images", "Promise", "Measured")
    for check in evaluation.promises:
        table.add_row(
            title(check.name, check.label), stated(check.name, check), counted(check.measured)
        )
    if all(check.name != "max_defer" for check in evaluation.promises):
        table.add_row(title("max_defer", None), "", counted(evaluation.deferral.deferred))
    show(table)
    verdict = headline(evaluation)
    show(
        f"{verdict.lead} {verdict.sentence}".strip(),
        *evaluation.caveats,
        f"Method: {evaluation.method}. {scope(evaluation.method)}",
        *(f"{finding.lead}: {finding.sentence}" for finding in other_findings(evaluation)),
        *images.explanation,
        *images.doubts,
        *advice(evaluation),
        *(_images_to_check(evaluation.diagnosis) if evaluation.diagnosis else ()),
    )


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
