"""An evaluation in words: names, numbers and findings, and the tables in the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from demur.service.core.predictor import Predictor
from demur.service.core.promises import SCOPE, Promise
from demur.service.core.tensors import Mask
from demur.training.evaluation.metrics import Metric
from demur.training.evaluation.results import (
    JPEG_QUALITY,
    OURS,
    Estimate,
    Evaluation,
    ForeignResult,
    Model,
    PromiseCheck,
    Quality,
    Standing,
    Verdict,
)
from demur.training.evaluation.scores import Outcomes, rare_class_remarks

_TITLES = {
    "ood_rate": "Flagged as foreign",
    "max_error": "Wrong, if not deferred",
    "coverage": "True class in the set",
    "max_defer": "Deferred",
    "max_miss": "Accepted as another class",
    "class_coverage": "True class in the set",
}

MODEL_NAMES: dict[Model, str] = {
    "backbone": "Backbone",
    "scaled": "Backbone, temperature scaled",
    "demur": "Demur",
}
METRICS = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "mce": "MCE",
    "aurc": "AURC",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR95",
}

_IN_PERCENT = ("share", "accuracy", "auroc", "aupr", "fpr95")
_SCORES = {
    "entropy": "entropy",
    "msp": "1 − MSP",
    "mean_entropy": "mean entropy",
    "mean_kl": "mean KL",
}
_SOURCES = {
    "backbone": "Backbone",
    "scaled": "Temperature scaled",
    "demur": "Demur",
    "component": "Part of the OOD score",
}

Tone = Literal["good", "neutral", "bad"]

TONES: dict[Standing | Verdict, Tone] = {
    "kept": "good",
    "within sampling error": "neutral",
    "untested": "neutral",
    "broken": "bad",
    "better": "good",
    "no clear difference": "neutral",
    "worse": "bad",
}

_CLASS_PROMISES_SHOWN = 3
_REMEDY = "If your traffic is like these images, renew the thresholds with demur calibrate."
_HEADLINE_METRICS: dict[Metric, str] = {"accuracy": "accuracy", "nll": "NLL", "ece": "ECE"}
_VERDICTS = {
    "better": "is better",
    "worse": "is worse",
    "no clear difference": "shows no clear difference",
}
_PROMISED = {
    "ood_rate": "at most {rate} of familiar images are flagged as foreign",
    "max_error": "at most {rate} of the answers given without review are wrong",
    "coverage": "at least {rate} of the prediction sets hold the true class",
    "max_defer": "at most {rate} of the images go to review",
    "max_miss": "at most {rate} of the “{label}” images pass as another class",
    "class_coverage": "at least {rate} of the prediction sets for “{label}” hold it",
}

Side = tuple[Predictor, Outcomes]


def title(promise: str, label: str | None) -> str:
    return _TITLES[promise] if label is None else f"{label!r}: {_TITLES[promise].lower()}"


def share(events: Mask) -> str:
    return f"{events.mean():.2%}" if len(events) else "n/a"


def percent(share: float) -> str:
    """Never 0% or 100% unless that is exact."""
    if (from_end := min(share, 1 - share)) < 1e-12:
        return f"{share:z.0%}"
    return f"{share:.2%}" if from_end > 5e-5 else f"{min(max(share, 1e-5), 1 - 1e-5):.3%}"


def figure(value: float, metric: str) -> str:
    return percent(value) if metric in _IN_PERCENT else _digits(value, metric, "")


def interval(found: Estimate, metric: str) -> str:
    return f"{figure(found.low, metric).removesuffix('%')} to {figure(found.high, metric)}"


def change(value: float, metric: str) -> str:
    """A difference of percentages is in points."""
    text = f"{100 * value:+z.2f}" if metric in _IN_PERCENT else _digits(value, metric, "+z")
    return text.replace("-", "−")


def stated(name: str, promise: Promise | PromiseCheck | None) -> str:
    if promise is None:
        return ""
    limit = f"{'≥' if name.endswith('coverage') else '≤'} {percent(promise.rate)}"
    return limit if promise.certified else "not certified"


def detector_name(key: str) -> str:
    if key == OURS:
        return "Demur: OOD score"
    source, _, score = key.partition(".")
    return f"{_SOURCES[source]}: {_SCORES.get(score, score.replace('_', ' '))}"


def _digits(value: float, metric: str, sign: str) -> str:
    return f"{value:{sign}.{5 if metric in ('brier', 'aurc') else 4}f}"


class Finding(NamedTuple):
    tone: Tone
    lead: str
    sentence: str


def headline(evaluation: Evaluation) -> Finding:
    checks, count = evaluation.promises, evaluation.images.count
    images = f"on {count:,} test image{'s' * (count != 1)}"
    standings = [check.standing for check in checks]
    uncertified = sum(not check.certified for check in checks)
    remark = (
        f"{uncertified} of the {len(checks)} could not be certified, for want of evidence."
        if uncertified
        else ""
    )
    if broken := standings.count("broken"):
        verb = "is" if broken == 1 else "are"
        lead = f"{broken:,} of {len(checks):,} promises {verb} broken {images}."
        return Finding("bad", lead, f"{_REMEDY} {remark}".strip())
    which = "Every promise that could be tested" if "untested" in standings else "Every promise"
    how = "holds within sampling error" if "within sampling error" in standings else "is kept"
    sure = set(standings) == {"kept"} and not uncertified and not evaluation.images.doubts
    return Finding("good" if sure else "neutral", f"{which} {how} {images}.", remark)


def promise_findings(evaluation: Evaluation) -> list[Finding]:
    """Of those about single classes, the first few: broken ones before the rest."""
    pooled = [check for check in evaluation.promises if check.label is None]
    own = [check for check in evaluation.promises if check.label is not None]
    own.sort(key=lambda check: check.standing != "broken")
    return [_promise(check) for check in (*pooled, *own[:_CLASS_PROMISES_SHOWN])]


def other_findings(evaluation: Evaluation) -> Iterator[Finding]:
    yield _against_scaling("Clean images", evaluation.quality, "Beside temperature scaling, Demur")
    if evaluation.corruptions and (unseen := evaluation.corruptions.unseen):
        opening = "Beside temperature scaling, on kinds of damage that the fit never saw, Demur"
        yield _against_scaling("Corrupted images", unseen.quality, opening)
    yield _foreign(evaluation)
    yield _handling(evaluation)


def _promise(check: PromiseCheck) -> Finding:
    promised = _PROMISED[check.name].format(rate=percent(check.rate), label=check.label)
    opening = "Promised" if check.certified else "Aimed for, but not certified"
    measured = "No image tested it."
    if share := check.measured:
        measured = f"Measured: {percent(share.value)} ({share.count:,} of {share.of:,})."
    lead = "Within error" if check.standing == "within sampling error" else check.standing
    return Finding(TONES[check.standing], lead.capitalize(), f"{opening}: {promised}. {measured}")


def _against_scaling(lead: str, quality: Quality, opening: str) -> Finding:
    verdicts = {metric: quality[metric].difference.verdict for metric in _HEADLINE_METRICS}

    def both(metric: Metric) -> str:
        ours, theirs = quality[metric].demur.value, quality[metric].scaled.value
        figures = f"{figure(ours, metric)} against {figure(theirs, metric)}"
        return f"{_HEADLINE_METRICS[metric]} ({figures})"

    clauses = [
        f"{phrase} in {_listed(those)}"
        for verdict, phrase in _VERDICTS.items()
        if (those := [both(metric) for metric in verdicts if verdicts[metric] == verdict])
    ]
    return Finding(_tone(list(verdicts.values())), lead, f"{opening} {'; it '.join(clauses)}.")


def _foreign(evaluation: Evaluation) -> Finding:
    given = [each for each in evaluation.foreign if not each.built_in]
    built_in = [each for each in evaluation.foreign if each.built_in]
    shares = _listed([f"{percent(each.flagged.value)} of {each.name}" for each in built_in])
    sentences = [*map(_given_set, given), f"Demur flags {shares} images."]
    if not given:
        sentences.append("Those are easy: no real foreign images were tried.")
    tone = _tone([each.difference["auroc"].verdict for each in given])
    missed = any(each.flagged.value < 1 for each in built_in)
    return Finding("bad" if missed else tone, "Foreign images", " ".join(sentences))


def _given_set(result: ForeignResult) -> str:
    ours, theirs = (percent(result.detectors[key].auroc.value) for key in (OURS, result.rival))
    return (
        f"Of “{result.name}”, Demur flags {percent(result.flagged.value)}, and beside the best "
        f"baseline it {_VERDICTS[result.difference['auroc'].verdict]} in AUROC ({ours} against "
        f"{theirs})."
    )


def _handling(evaluation: Evaluation) -> Finding:
    """No promise covers it. Up to twice the promised rate is taken for tolerable."""
    flagged = {name: each.flagged["demur"] for name, each in evaluation.handling.items()}
    accuracy = {name: percent(each.accuracy["demur"]) for name, each in evaluation.handling.items()}
    worst = max(flagged["jpeg"], flagged["enlarged"], key=lambda share: share.value)
    rate = evaluation.promise("ood_rate").rate
    tone: Tone = "good" if worst.value <= rate else "neutral"
    return Finding(
        "bad" if worst.value > 2 * rate and worst.low > rate else tone,
        "Harmless handling",
        f"Of familiar images, {percent(flagged['jpeg'].value)} are flagged after saving as JPEG at "
        f"quality {JPEG_QUALITY}, and {percent(flagged['enlarged'].value)} after enlarging. The "
        f"promise for unchanged ones is {percent(rate)}. Accuracy goes from "
        f"{accuracy['unchanged']} to {accuracy['jpeg']} and {accuracy['enlarged']}.",
    )


def _tone(verdicts: Sequence[Verdict]) -> Tone:
    better, worse = "better" in verdicts, "worse" in verdicts
    return "neutral" if better == worse else "good" if better else "bad"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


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


def print_promises(subject: str, sides: Mapping[str, Side]) -> None:
    """What each side promises beside what it does. The remarks below are about the last."""
    console = _console()
    predictor, outcomes = list(sides.values())[-1]
    console.print(_promise_table(predictor.manifest.classes, subject, sides))
    for sentence in (*predictor.caveats, *rare_class_remarks(predictor, outcomes), SCOPE):
        console.print(sentence, soft_wrap=True)


def _promise_table(classes: Sequence[str], subject: str, sides: Mapping[str, Side]) -> Table:
    headings = (f"{side}{what}".capitalize() for side in sides for what in ("promise", "measured"))
    table = _table(subject, *headings)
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
