"""An evaluation in words: names, numbers and findings."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from demur.promises.standing import (
    Estimate,
    PromiseCheck,
    Standing,
    Verdict,
    counted,
    percent,
)
from demur.training.evaluation.metrics import Metric
from demur.training.evaluation.results import (
    JPEG_QUALITY,
    OURS,
    Diagnosis,
    Evaluation,
    ForeignResult,
    Model,
    Quality,
)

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
    "too few images": "neutral",
    "not certified": "neutral",
    "broken": "bad",
    "better": "good",
    "no clear difference": "neutral",
    "worse": "bad",
}

_CLASS_PROMISES_SHOWN = 3
_MUCH_DEFERRED = 0.25
_REMEDY = "If your traffic is like these images, renew the thresholds with demur calibrate."
_TEST_LATER = "To test them, run demur evaluate on new labelled images."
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
    "max_escape": "at most {rate} of the other classes' images pass as “{label}”",
    "class_coverage": "at least {rate} of the prediction sets for “{label}” hold it",
}


def figure(value: float, metric: str) -> str:
    return percent(value) if metric in _IN_PERCENT else _digits(value, metric, "")


def interval(found: Estimate, metric: str) -> str:
    return f"{figure(found.low, metric).removesuffix('%')} to {figure(found.high, metric)}"


def change(value: float, metric: str) -> str:
    """A difference of percentages is in points."""
    text = f"{100 * value:+z.2f}" if metric in _IN_PERCENT else _digits(value, metric, "+z")
    return text.replace("-", "−")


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


def cost_and_gain(evaluation: Evaluation) -> str:
    deferred, limit = (
        round(100 * evaluation.deferral.deferred.value),
        evaluation.promise("max_error"),
    )
    rate = f"{round(100 * limit.rate, 2):g}%"
    wrong = f"at most {rate} are wrong (certified)"
    if not limit.certified:
        wrong = f"the aim is that at most {rate} are wrong (not certified)"
    elif limit.standing == "broken":
        wrong = f"at most {rate} should be wrong, but here {counted(limit.measured)} are"
    elif limit.standing in ("untested", "too few images"):
        wrong = f"at most {rate} should be wrong, which only further images can test"
    if deferred == 100:
        return "Of 100 images, all go to a person."
    verb = "goes" if deferred == 1 else "go"
    return f"Of 100 images, {deferred} {verb} to a person; of the other {100 - deferred}, {wrong}."


def accepted_classes(evaluation: Evaluation) -> str:
    names = _listed([f"“{name}”" for name in evaluation.accept_only])
    return f"Only answers of {names} are accepted." if names else ""


def headline(evaluation: Evaluation) -> Finding:
    checks, count = evaluation.promises, evaluation.images.count
    images = f"on {count:,} test image{'s' * (count != 1)}"
    standings = [check.standing for check in checks]
    uncertified = sum(not check.certified for check in checks)
    remark = ""
    if uncertified:
        remark = f"{uncertified} of the {len(checks)} could not be certified, for want of evidence."
    if evaluation.images.out_of_fold:
        lead = "Every label served the fit, so no image is left to test the promises."
        return Finding("neutral", lead, f"{_TEST_LATER} {remark}".strip())
    if broken := standings.count("broken"):
        verb = "is" if broken == 1 else "are"
        lead = f"{broken:,} of {len(checks):,} promises {verb} broken {images}."
        return Finding("bad", lead, f"{_REMEDY} {remark}".strip())
    if set(standings) == {"kept"}:
        tone: Tone = "neutral" if evaluation.images.doubts else "good"
        return Finding(tone, f"Every promise is kept {images}.", "")
    if {"untested", "too few images"} & set(standings):
        remark = f"They are too few to test every one. {remark}".strip()
    return Finding("neutral", f"No promise is clearly broken {images}.", remark)


def advice(evaluation: Evaluation) -> list[str]:
    """Only for a model that is weak for its limits."""
    weak = evaluation.deferral.deferred.value > _MUCH_DEFERRED
    return evaluation.diagnosis.advice if evaluation.diagnosis and weak else []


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
    if evaluation.diagnosis:
        yield _unknown_classes(evaluation.diagnosis)
    if evaluation.handling:
        yield _handling(evaluation)


def _promise(check: PromiseCheck) -> Finding:
    promised = _PROMISED[check.name].format(rate=percent(check.rate), label=check.label)
    opening = "Promised" if check.certified else "Aimed for, but not certified"
    measured = "No image tested it."
    if share := check.measured:
        measured = f"Measured: {counted(share)}."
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
    shares = _listed(
        [f"{each.flagged.count} of {each.flagged.of} {each.name}" for each in built_in]
    )
    sentences = [*map(_given_set, given), f"Demur flags {shares} images."]
    if not given:
        sentences.append("Those are easy: no real foreign images were tried.")
    tone = _tone([each.difference["auroc"].verdict for each in given])
    missed = any(each.flagged.value < 1 for each in built_in)
    return Finding("bad" if missed else tone, "Foreign images", " ".join(sentences))


def _given_set(result: ForeignResult) -> str:
    ours, theirs = (percent(result.detectors[key].auroc.value) for key in (OURS, result.rival))
    return (
        f"Of “{result.name}”, Demur flags {counted(result.flagged)}, and beside the best "
        f"baseline it {_VERDICTS[result.difference['auroc'].verdict]} in AUROC ({ours} against "
        f"{theirs})."
    )


def _unknown_classes(diagnosis: Diagnosis) -> Finding:
    if not (left_out := diagnosis.unknown_classes):
        sentence = "Not estimated: that takes a new last layer, and three classes of ten images."
        return Finding("neutral", "Unknown classes", sentence)
    flagged, images = np.sum([(each.flagged.count, each.flagged.of) for each in left_out], axis=0)
    hardest = min(left_out, key=lambda each: each.auroc)
    sentence = (
        f"With {len(left_out)} classes left out in turn, {percent(flagged / images)} of their "
        f"images ({flagged:,} of {images:,}) are flagged, at a mean AUROC of "
        f"{percent(fmean(each.auroc for each in left_out))}. “{hardest.name}” is the hardest."
    )
    return Finding("neutral", "Unknown classes", sentence)


def _handling(evaluation: Evaluation) -> Finding:
    """No promise covers it. Up to twice the promised rate is taken for tolerable."""
    flagged = {name: each.flagged["demur"] for name, each in evaluation.handling.items()}
    accuracy = {name: percent(each.accuracy["demur"]) for name, each in evaluation.handling.items()}
    worst = max(flagged["jpeg"], flagged["enlarged"], key=lambda share: share.value)
    promise = evaluation.promise("ood_rate")
    rate = promise.rate
    tone: Tone = "good" if worst.value <= rate and promise.standing == "kept" else "neutral"
    return Finding(
        "bad" if worst.value > 2 * rate and worst.low > rate else tone,
        "Harmless handling",
        f"Of familiar images, {counted(flagged['jpeg'])} are flagged after saving as JPEG at "
        f"quality {JPEG_QUALITY}, and {counted(flagged['enlarged'])} after enlarging. The "
        f"promise for unchanged ones is {percent(rate)}. Their accuracy goes from "
        f"{accuracy['unchanged']} to {accuracy['jpeg']} and {accuracy['enlarged']}.",
    )


def _tone(verdicts: Sequence[Verdict]) -> Tone:
    better, worse = "better" in verdicts, "worse" in verdicts
    return "neutral" if better == worse else "good" if better else "bad"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
