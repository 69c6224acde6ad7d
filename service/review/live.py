"""The live error of the bundle in use, kept up to date from the journal, and its gauges."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import Metric

from demur.data.captures import random_bits, second_of
from demur.data.verdicts import Journal, JournalEntry
from demur.inference.predictor import Predictor
from demur.promises.definitions import Outcomes
from demur.promises.eligibility import in_proportion
from demur.promises.evidence import UNLABELLED, Rows, history, label_indices
from demur.promises.live import JudgedAudit, Live, StopCause
from demur.service.monitoring.exposition import MAX_NAMED, gauge, labelled_gauge

_CHUNK = 500  # Verdicts that are held whole at one time.
_OUTCOMES = ("label", "predicted", "ood", "deferred", "covered")
_VERDICT = np.dtype(
    [
        ("time", "u4"),  # With `draw`, the capture's id.
        ("draw", "u8"),
        ("judged_at", "f8"),
        ("position", "u4"),
        ("was_deferred", "?"),  # When it was served, perhaps by other rates.
        *((name, "i4") for name in ("label", "predicted")),
        *((name, "?") for name in ("ood", "deferred", "covered")),
    ]
)


class AuditLabels:
    """One bundle's audit images that have had a verdict, in 36 bytes each."""

    def __init__(self, journal: Journal, predictor: Predictor) -> None:
        self.predictor = predictor
        self.last_verdict = 0.0  # In Unix seconds.
        self._journal = journal
        self._read = "", 0  # Which journal, and up to which byte.
        self._verdicts = np.empty(0, _VERDICT)  # In the order of their captures.
        self._sizes: dict[str, tuple[int, int]] = {}

    def follow(self) -> bool:
        """Takes in the journal's new entries. True if any was about these images."""
        journal, size = self._journal.identity() or self._read
        if is_another := self._read[0] != journal:  # It appears with all the labels that there are.
            self._verdicts, self._sizes, self.last_verdict = np.empty(0, _VERDICT), {}, 0
        if is_another or self._read[1] > size:
            self._read = journal, 0
        entries = self._new_entries()
        new = [self._decide(each) for each in iter(lambda: list(islice(entries, _CHUNK)), [])]
        if new:
            every = np.concatenate([self._verdicts, *new])
            order = np.lexsort([every[name] for name in ("judged_at", "draw", "time")])
            self._verdicts = every[order[np.append(np.diff(every["draw"][order]) != 0, True)]]
        return bool(new) or is_another

    def judged(self) -> JudgedAudit:
        rows = self._verdicts[self._verdicts["label"] != UNLABELLED]
        decided = {name: rows[name] for name in _OUTCOMES}
        return JudgedAudit(
            Outcomes(**decided, inspects=self.predictor.manifest.inspects),
            in_proportion(rows["was_deferred"], rows["draw"], self._size()),
            np.sort(rows["position"]).astype(np.int64),  # Workers number them a little out of turn.
            rows["time"].astype(np.int64),
        )

    def live(self) -> Live:
        return Live.of(self.predictor.certificate, self.judged(), sum(self._size()))

    def _size(self) -> Sequence[int]:
        return [sum(size[side] for size in self._sizes.values()) for side in (0, 1)]

    def _new_entries(self) -> Iterator[JournalEntry]:
        for entry, offset in self._journal.read(self._read[1]):
            self._read = self._read[0], offset
            if entry.queue == "audit" and entry.model in self.predictor.names_in_store:
                entry.count_audit(self._sizes)
                self.last_verdict = max(self.last_verdict, entry.time)
                yield entry

    def _decide(self, entries: list[JournalEntry]) -> NDArray[Any]:
        """Each answer again, by the rates in force, so that a restart with others loses none."""
        answers, names = [each.answer for each in entries], [each.verdict.name for each in entries]
        predictor, classes = self.predictor, self.predictor.manifest.classes
        rows = Rows.of_answers(answers, history(label_indices(names, classes)), len(classes))
        outcomes = predictor.rule.outcomes(rows)
        # What rests on a probability that was not kept stands.
        for row, answer in enumerate(answers):
            if rows.label_probability[row] == 0:
                outcomes.covered[row] = names[row] in (answer["prediction_set"] or ())
            if "possible_miss" in answer["reasons"] and len(answer["probabilities"]) < len(classes):
                outcomes.deferred[row] |= bool(predictor.promises.max_miss)
        verdicts = np.empty(len(entries), _VERDICT)
        verdicts[["time", "draw", "judged_at", "position", "was_deferred"]] = [
            (second_of(e.id), random_bits(e.id), e.time, e.position, e.answer["defer"])
            for e in entries
        ]
        for name in _OUTCOMES:
            verdicts[name] = getattr(outcomes, name)
        return verdicts


class LiveGauges(NamedTuple):
    live: Live

    def collect(self) -> Iterator[Metric]:
        """Promises are named as in `demur_promised_rate`."""
        live, audit = self.live, self.live.audit
        rates = {name: rate for name, label, rate in live.each() if label is None}
        for name, by_class in (("max_miss", live.max_miss), ("max_escape", live.max_escape)):
            worst_first = sorted(by_class.items(), key=lambda item: not item[1].violated)
            rates |= {f"{name}:{label}": rate for label, rate in islice(worst_first, MAX_NAMED)}
        if live.class_coverage:
            rates["class_coverage"] = max(
                live.class_coverage.values(), key=lambda rate: rate.lower - rate.limit
            )
        for name, field, meaning in (
            ("promise_violated", "violated", "1 while labelled audit images refute the promise."),
            ("live_labelled", "labelled", "Labelled audit images that count for the promise."),
            ("live_lower", "lower", "Lower bound of the rate at which the promise fails."),
            ("live_upper", "upper", "Upper bound of the rate at which the promise fails."),
            ("live_limit", "limit", "The highest rate of failures that the promise allows."),
        ):
            values = {promise: getattr(rate, field) for promise, rate in rates.items()}
            yield labelled_gauge("promise", name, meaning, values)
        counts = audit.model_dump(include={"captured", "labelled", "skipped"})
        yield labelled_gauge(
            "state", "audit_images", "Audit images of the model in use, by state.", counts
        )
        causes: dict[str, float] = {each: each == audit.cause for each in get_args(StopCause)}
        yield labelled_gauge("cause", "audit_stopped", "1 while no image joins the audit.", causes)
        waited = time.time() - audit.waiting_since.timestamp() if audit.waiting_since else 0
        yield gauge(
            "audit_waiting_seconds", "Time since the last verdict, while audit images wait.", waited
        )
