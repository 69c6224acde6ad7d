"""The live error of the bundle in use, from the label store, for `/model` and for Prometheus."""

import logging
import threading
import time
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from demur.errors import UnavailableError
from demur.inference.predictor import Predictor
from demur.promises.evidence import Rows, history, label_indices
from demur.promises.live import Live, LiveRate
from demur.service.monitoring.exposition import MAX_NAMED

if TYPE_CHECKING:  # The database's driver is loaded only where there is a review.
    from demur.data.labels import Audit, LabelStore

FRESH_FOR = 2.0  # Seconds.

logger = logging.getLogger(__name__)


def live_error(predictor: Predictor, audit: "Audit") -> Live:
    """Each answer is decided again by the rates in force, so a restart with others loses none."""
    answers, names = [each.answer for each in audit.judged], [e.verdict.name for e in audit.judged]
    classes = predictor.manifest.classes
    rows = Rows.of_answers(answers, history(label_indices(names, classes)), len(classes))
    outcomes = predictor.rule.outcomes(rows)
    for row, answer in enumerate(answers):  # What rests on a probability that was not kept stands.
        if rows.label_probability[row] == 0:
            outcomes.covered[row] = names[row] in (answer["prediction_set"] or ())
        if "possible_miss" in answer["reasons"] and len(answer["probabilities"]) < len(classes):
            outcomes.deferred[row] |= bool(predictor.promises.max_miss)
    return Live.of(predictor.certificate, outcomes, audit.fair, audit.positions, audit.captured)


class LiveGauges(NamedTuple):
    live: Live

    def collect(self) -> Iterator[Metric]:
        """Promises are named as in `demur_promised_rate`."""
        live = self.live
        rates = {name: rate for name, rate in live if isinstance(rate, LiveRate)}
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
            family = GaugeMetricFamily(f"demur_{name}", meaning, labels=["promise"])
            for promise, rate in rates.items():
                family.add_metric([promise], float(getattr(rate, field)))
            yield family
        family = GaugeMetricFamily("demur_audit_images", "Of the model in use.", labels=["state"])
        for state, count in live.audit:
            family.add_metric([state], count)
        yield family


class LiveMonitor:
    """Reads the store when asked, so that every worker and replica gives the same figures."""

    def __init__(self, store: "LabelStore") -> None:
        self._store = store
        self._reading = threading.Lock()
        self._last: tuple[str, float, Live | None] = "", 0, None

    def of(self, predictor: Predictor) -> Live | None:
        """None while the store does not answer. It blocks."""
        with self._reading:
            model, expires, live = self._last
            if model != predictor.id or time.monotonic() > expires:
                try:
                    live = live_error(predictor, self._store.audit(predictor.names_in_store))
                except UnavailableError as error:
                    logger.warning("The live error is unknown. %s", error)
                    live = None
                self._last = predictor.id, time.monotonic() + FRESH_FOR, live
            return live
