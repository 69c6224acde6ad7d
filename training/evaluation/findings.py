"""The plain sentences that sum an evaluation up."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from training.evaluation.metrics import Metric
from training.evaluation.results import (
    JPEG_QUALITY,
    OURS,
    Evaluation,
    ForeignResult,
    PromiseCheck,
    Quality,
    Standing,
    Verdict,
)
from training.evaluation.wording import figure, percent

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
