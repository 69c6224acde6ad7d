"""How the promises stand, for the review page: in figures, over time, and in words."""

from datetime import UTC, datetime, timedelta
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from demur.inference.predictor import Predictor
from demur.promises.live import (
    AuditState,
    JudgedAudit,
    Live,
    LiveRate,
    LiveTest,
    StopCause,
    labels_to_certify,
    live_tests,
)
from demur.promises.standing import inspection_summary, percent, title

Standing = Literal["broken", "kept", "open", "untested"]

LONG_WAIT = timedelta(days=7)  # As in the alert DemurAuditUnlabelled.
MAX_SHOWN = 12  # Promises, the broken ones first.
POINTS = 24  # In each chart.

_STOPPED: dict[StopCause, str] = {
    "quota": "Its half of --max-capture-bytes is full. Raise that, move labelled images to an "
    "archive, or let --evict-unlabelled delete the others.",
    "disk": "The capture folder cannot be written. Its disk may be full.",
    "store": "The label store does not answer. The service's log says why.",
    "off": "--audit-rate is 0.",
}
_COVERAGE_FAILS = "True class not in the set"


class Warnings(BaseModel):
    """What no reviewer may miss."""

    broken: list[str]
    blind: list[str]

    @classmethod
    def of(cls, predictor: Predictor, live: Live | None) -> Self:
        if live is None:
            return cls(broken=[], blind=[])
        broken = [
            f"{_failure(predictor, name, label)}: recently at least {percent(rate.lower)}, "
            f"where the limit is {percent(rate.limit)}."
            for name, label, rate in live.each()
            if rate.violated
        ]
        blind, now = [], datetime.now(UTC)
        if cause := live.audit.cause:
            blind.append(
                f"The audit has stopped, so a new fault would go unseen. {_STOPPED[cause]}"
            )
        if (waited := now - (live.audit.waiting_since or now)) > LONG_WAIT:
            blind.append(f"No audit image has been labelled for {waited.days} days.")
        return cls(broken=broken[:MAX_SHOWN], blind=blind)


class Point(BaseModel):
    """The bounds by the images that were captured up to a time."""

    time: int
    lower: float
    upper: float


class PromiseView(BaseModel):
    title: str  # Of a failure.
    certified: bool
    standing: Standing
    rate: LiveRate
    history: list[Point]


class PromisesView(BaseModel):
    model: str
    audit: AuditState
    promises: list[PromiseView]
    not_shown: int
    remarks: list[str]
    advice: list[str]

    @classmethod
    def of(cls, predictor: Predictor, judged: JudgedAudit, live: Live) -> Self:
        certificate = predictor.certificate
        rates = {(name, label): rate for name, label, rate in live.each()}
        tests = sorted(
            live_tests(certificate),
            key=lambda t: (not rates[t[:2]].violated, t.name != "max_error"),
        )
        promises = [_promise(predictor, judged, t, rates[t[:2]]) for t in tests[:MAX_SHOWN]]
        needed = labels_to_certify(certificate, judged, live)
        remarks = []
        if certificate.terms.inspects:  # With no limit on them, escapes would not show.
            remarks = inspection_summary(certificate, judged[judged.fair].outcomes)
        return cls(
            model=predictor.id,
            audit=live.audit,
            promises=promises,
            not_shown=len(tests) - len(promises),
            remarks=remarks,
            advice=_advice(promises, needed, labels_to_certify(certificate, judged, live, True)),
        )


def _promise(
    predictor: Predictor, judged: JudgedAudit, test: LiveTest, rate: LiveRate
) -> PromiseView:
    promise, times = predictor.promises.get(test.name, test.label), judged.times
    history = []
    for time in (
        np.unique(np.linspace(times[0], times[-1], POINTS).astype(int)) if len(times) else []
    ):
        then = judged[times <= time].rate(predictor.certificate, test)
        history.append(Point(time=time, lower=then.lower, upper=then.upper))
    standing: Standing = "kept" if rate.upper <= rate.limit else "open"
    return PromiseView(
        title=_failure(predictor, test.name, test.label),
        certified=bool(promise and promise.certified),
        standing="broken" if rate.violated else standing if rate.labelled else "untested",
        rate=rate,
        history=history,
    )


def _failure(predictor: Predictor, name: str, label: str | None) -> str:
    if name.endswith("coverage"):
        return _COVERAGE_FAILS if label is None else f"{label!r}: {_COVERAGE_FAILS.lower()}"
    return title(name, label, predictor.manifest.good)


def _advice(promises: list[PromiseView], needed: int, after_a_change: int) -> list[str]:
    """Only the update can tell how good the new model is, and whether the traffic changed."""
    advice, is_broken = [], any(each.standing == "broken" for each in promises)
    if not is_broken and all(each.certified for each in promises):
        return [
            "No promise is shown to be broken. Go on labelling audit images every day or week, "
            "since only they can reveal a fault.",
            "While the images stay as they were, “demur update” needs no further labels. If it "
            f"finds that they have changed, it needs at least {after_a_change:,} from since then.",
        ]
    if is_broken:
        advice.append("Have people check the accepted answers for now, and look for what changed.")
    if needed:
        advice.append(
            f"Label at least {needed:,} more audit images. That would certify these limits for a "
            "model that makes no mistake. One that makes some may need many times as many."
        )
    return [
        *advice,
        "Run “demur update” on the capture folder. It says how many labels it lacks, and which "
        "limits it can certify now. Then check the new bundle with “demur compare”, and reload.",
    ]
