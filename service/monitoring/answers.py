"""Metrics about what the model answers."""

from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client.core import Metric

from service.core.decisions import Prediction, Reason
from service.core.predictor import Predictor
from service.monitoring.comparisons import ComparisonCounters, ModelComparisons
from service.monitoring.instruments import Instruments
from service.monitoring.sources import SourceMetrics
from service.monitoring.window import Records, Window

_NATS = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.3, 4, 7)
_CONFIDENCE = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_OOD_SCORES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, 30, 100)


class AnswerMetrics:
    def __init__(self, make: Instruments, window: Window, sources: SourceMetrics) -> None:
        self._predictions = make.counter("predictions", "Images answered.")
        self._ood = make.counter("ood", "Images flagged as foreign.")
        self._deferrals = make.counter("deferrals", "Images deferred, for any reason.")
        self._reasons = make.counters(
            "deferral_reasons", "Reasons given for deferring; an image can have several.", "reason"
        )
        self._uncertainty = make.histograms(
            "uncertainty_nats", "The entropy of an answer and its two terms.", _NATS, "term"
        )
        self._confidence = make.histogram("confidence", "The top probability.", _CONFIDENCE)
        self._ood_score = make.histogram("ood_score", "The OOD score.", _OOD_SCORES)
        for reason in get_args(Reason):
            self._reasons(reason)
        self._counters = ComparisonCounters(make)
        self._window = window
        self._sources = sources
        self._comparisons: ModelComparisons | None = None

    def serving(self, predictor: Predictor) -> None:
        """Call it again after a reload: drift starts afresh, and the old model's series go."""
        self._comparisons = ModelComparisons(predictor, self._counters, self._window)

    def answered(
        self, prediction: Prediction, source: str | None = None, model: str | None = None
    ) -> None:
        """An answer of a `model` that has since been replaced is counted, but is no drift."""
        self._predictions.inc()
        if prediction.ood:
            self._ood.inc()
        if prediction.defer:
            self._deferrals.inc()
        for reason in prediction.reasons:
            self._reasons(reason).inc()
        self._uncertainty("total").observe(prediction.total)
        self._uncertainty("mean_entropy").observe(prediction.mean_entropy)
        self._uncertainty("mean_kl").observe(prediction.mean_kl)
        self._confidence.observe(prediction.confidence)
        self._ood_score.observe(prediction.ood_score)
        if self._comparisons is None or model not in (None, self._comparisons.model):
            return
        comparison = self._comparisons.answered(prediction)
        if source and comparison:
            self._sources.answered(source, prediction, comparison)

    def current(self, recorded: Iterable[Metric], recent: Records) -> Iterator[Metric]:
        """`recorded` without the series of earlier models, and then this model's gauges."""
        comparisons = self._comparisons
        if comparisons is None:
            yield from recorded
            return
        model = comparisons.model
        for family in recorded:
            family.samples = [s for s in family.samples if s.labels.get("model", model) == model]
            yield family
        yield from comparisons.gauges(recent)
