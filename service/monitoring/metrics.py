"""Every counter and histogram that the service records: of traffic, answers, drift and sources."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from random import Random
from typing import Literal, get_args

import numpy as np
from filelock import FileLock
from prometheus_client import generate_latest
from prometheus_client.core import Metric

from demur.data.captures import CaptureOutcome, Purpose
from demur.errors import ShedReason
from demur.inference.predictor import Prediction, Predictor
from demur.promises.definitions import Reason
from demur.service.monitoring.drift import (
    EDGES,
    SCORES,
    DriftBaseline,
    DriftComparison,
    RecentAnswers,
    Records,
    no_records,
)
from demur.service.monitoring.exposition import (
    MODEL_NAME,
    OTHER,
    ClassLabels,
    MetricsSnapshot,
    merged,
    model_gauges,
    recent_gauges,
)
from demur.service.monitoring.instruments import Instruments, SharedCounters
from demur.service.monitoring.sharing import SharedFiles

ReloadOutcome = Literal["ok", "failed"]

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)

_scores_of = attrgetter(*SCORES)

_NATS = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.3, 4, 7)
_CONFIDENCE = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_OOD_SCORES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, 30, 100)


class TrafficMetrics:
    """How the service copes. No label value is taken from a request."""

    def __init__(self, make: Instruments) -> None:
        self._requests = make.counters(
            "requests", "HTTP requests answered.", MODEL_NAME, "route", "status"
        )
        self._latency = make.histograms(
            "request_duration_seconds", "Time to answer a request.", _SECONDS, MODEL_NAME, "route"
        )
        self._stages = make.histograms(
            "stage_duration_seconds",
            "Time in a stage: decode and queue for each image, inference for each batch.",
            _SECONDS,
            "stage",
        )
        self._batch_size = make.histogram("batch_size", "Images in a batch.", _BATCH_SIZES)
        self._shed = make.counters(
            "shed",
            "Requests, and images of a batch, refused for want of capacity.",
            MODEL_NAME,
            "reason",
        )
        self._reloads = make.counters("reloads", "Attempts to change the model.", "outcome")
        self._restarts = make.counter("worker_restarts", "Workers that ended and were replaced.")
        self._captures = make.counters(
            "captures",
            "Images chosen for capture, and what became of them.",
            MODEL_NAME,
            "purpose",
            "outcome",
        )
        # A series that first appears at 1 shows no increase, so each starts at 0.
        self.expect("")
        for outcome in get_args(ReloadOutcome):
            self._reloads(outcome)

    def expect(self, key: str) -> None:
        for reason in get_args(ShedReason):
            self._shed(key, reason)

    def request_ended(self, key: str, route: str, status: int, seconds: float) -> None:
        self._requests(key, route, status).inc()
        self._latency(key, route).observe(seconds)

    def stage_took(self, stage: Literal["decode", "queue", "inference"], seconds: float) -> None:
        self._stages(stage).observe(seconds)

    def batch_ran(self, size: int) -> None:
        self._batch_size.observe(size)

    def shed(self, reason: ShedReason, key: str = "") -> None:
        self._shed(key, reason).inc()

    def reload_ended(self, outcome: ReloadOutcome) -> None:
        self._reloads(outcome).inc()

    def capture_ended(self, key: str, purpose: Purpose, outcome: CaptureOutcome) -> None:
        self._captures(key, purpose, outcome).inc()

    def worker_replaced(self) -> None:
        self._restarts.inc()


class SourceNames:
    """The first `limit` sources to come, at any worker, keep their names. The rest share one."""

    def __init__(self, limit: int, shared: SharedFiles | None) -> None:
        self._limit = limit
        self._file = shared.named("sources.jsonl") if shared else None
        self._named: set[str] = set()

    def label(self, source: str) -> str:
        if source != OTHER and source not in self._named and len(self._named) < self._limit:
            with suppress(OSError):  # A metric is not worth a failed prediction.
                self._enrol(source)
        return source if source in self._named else OTHER

    def _enrol(self, source: str) -> None:
        if self._file is None:
            self._named.add(source)
            return
        with FileLock(self._file.with_suffix(".lock"), timeout=0.1), self._file.open("a+") as file:
            file.seek(0)
            listed = set(_whole_names(file))
            named = self._named | listed  # The file may have been deleted since the last look.
            if len(named) < self._limit:
                named.add(source)
            file.writelines(f"\n{json.dumps(name)}" for name in named - listed)
        self._named = named


def _whole_names(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        with suppress(ValueError):  # Cut short by a kill or a full disk.
            yield json.loads(line)


class SourceMetrics:
    """By the `source` that a request names: the one label that comes from clients."""

    def __init__(self, make: Instruments, names: SourceNames) -> None:
        self._names = names
        self._counters = [
            make.counters(f"source_{name}", f"{meaning}, for requests with a source.", "source")
            for name, meaning in (
                ("predictions", "Images answered"),
                ("ood", "Images flagged as foreign"),
                ("deferrals", "Images deferred"),
                ("expected_ood", "OOD flags that calibration images of the same classes would get"),
                ("calibration_variance", "1 / the calibration images of each answer's class"),
            )
        ]

    def answered(self, source: str, prediction: Prediction, comparison: DriftComparison) -> None:
        # A source may see one class alone, so its noise is that of the class's own few images.
        variance = 1 / max(1, comparison.peers)
        amounts = (1, prediction.ood, prediction.defer, comparison.ood_chance, variance)
        label = self._names.label(source)
        for counter, amount in zip(self._counters, amounts, strict=True):
            counter(label).inc(amount)


class ComparisonCounters:
    """Made once, and shared by each model that a worker serves."""

    def __init__(self, make: Instruments) -> None:
        self.percentiles = make.histograms(
            "percentile",
            "Where an answer's score lies among its class's calibration images.",
            EDGES.tolist(),
            "model",
            "score",
        )
        self.classes = make.counters(
            "predicted_class", "Images answered, by predicted class.", "model", "class"
        )
        self.expected_ood = make.counter(
            "expected_ood", "OOD flags that calibration images of the same classes would get."
        )
        self.expected_deferrals = make.counter(
            "expected_deferrals", "Deferrals that calibration images of the same classes would get."
        )
        self.variance = make.counter(
            "calibration_variance",
            "Grows with each answer by 1 / the calibration images that the class mix rests on.",
        )


class ModelComparisons:
    """The answers against the calibration images of the model in use."""

    def __init__(
        self, predictor: Predictor, counters: ComparisonCounters, window: RecentAnswers
    ) -> None:
        rows, classes = predictor.familiar, predictor.manifest.classes
        labels = ClassLabels(classes, rows.predicted)
        self.model = predictor.id
        self._counters = counters
        self._window = window
        self._baseline = DriftBaseline(rows, predictor.promises, classes, Random())
        self._percentiles = [counters.percentiles(self.model, score) for score in SCORES]
        self._classes = [counters.classes(self.model, label) for label in labels.by_index]
        self._model_gauges = list(model_gauges(predictor, labels))
        self._promised_ood_rate = predictor.promises.ood_rate.rate
        window.restart(self.model)

    def answered(self, prediction: Prediction) -> DriftComparison | None:
        if len(prediction.probabilities) != len(self._classes):
            return None  # It was under way when a model with other classes was loaded.
        comparison = self._baseline.compare(prediction.index, _scores_of(prediction))
        for histogram, percentile in zip(self._percentiles, comparison.percentiles, strict=True):
            histogram.observe(percentile)
        self._classes[prediction.index].inc()
        self._counters.expected_ood.inc(comparison.ood_chance)
        self._counters.expected_deferrals.inc(comparison.deferral_chance)
        self._counters.variance.inc(comparison.variance)
        self._window.add(prediction, comparison)
        return comparison

    def gauges(self, recent: Records) -> Iterator[Metric]:
        yield from self._model_gauges
        yield from recent_gauges(recent, self._promised_ood_rate, len(self._classes))


class AnswerMetrics:
    """What one model answers."""

    def __init__(self, make: Instruments, window: RecentAnswers, sources: SourceMetrics) -> None:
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
        self.window = window
        self._sources = sources
        self._comparisons: ModelComparisons | None = None

    def serving(self, predictor: Predictor) -> None:
        """Call it again after a reload: drift starts afresh, and the old model's series go."""
        self._comparisons = ModelComparisons(predictor, self._counters, self.window)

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
        if prediction.has_probabilities:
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

    @property
    def model(self) -> str | None:
        """The id of the bundle in use."""
        return self._comparisons.model if self._comparisons else None

    def gauges(self, records: Records) -> Iterable[Metric]:
        comparisons = self._comparisons
        return comparisons.gauges(self.window.latest(records)) if comparisons else ()


class Metrics:
    """A scrape shows this machine's figures, or those that `pooled` gives once it is set."""

    def __init__(self, max_sources: int = 0, shared: SharedFiles | None = None) -> None:
        self._shared = shared
        self._counters = SharedCounters(shared)
        self._instruments = Instruments(self._counters)
        self._sources = SourceNames(max_sources, shared)
        self._answers: dict[str, AnswerMetrics] = {}
        self.traffic = TrafficMetrics(self._instruments)
        self.pooled: Callable[[], MetricsSnapshot] | None = None
        self.further_gauges: Callable[[], Mapping[str, Iterable[Metric]]] = dict  # By key.

    def answers(self, key: str = "") -> AnswerMetrics:
        """Of the model with this key."""
        if key not in self._answers:
            self.traffic.expect(key)
            make, window = (
                self._instruments.labelled(**{MODEL_NAME: key}),
                RecentAnswers(self._shared, key),
            )
            # A new dictionary, since a scrape's thread may be going through the old one.
            self._answers = self._answers | {
                key: AnswerMetrics(make, window, SourceMetrics(make, self._sources))
            }
        return self._answers[key]

    def drop(self, key: str) -> None:
        self._answers = {other: each for other, each in self._answers.items() if other != key}

    def publish(self) -> None:
        """Writes any of this worker's shared files that were deleted, or found no room."""
        self._counters.publish()
        for answers in self._answers.values():
            answers.window.publish()

    def snapshot(self) -> MetricsSnapshot:
        rings = [answers.window.records() for answers in self._answers.values()]
        return MetricsSnapshot.of(
            self._instruments.collect(), np.concatenate([no_records(), *rings])
        )

    def collect(self) -> Iterator[Metric]:
        """Without the series of bundles that were replaced, and of models that were dropped."""
        self.publish()
        pooled, answers = self.pooled and self.pooled(), self._answers
        in_use = {"": None} | {key: each.model for key, each in answers.items() if each.model}
        for family in pooled.metrics() if pooled else self._instruments.collect():
            family.samples = [
                sample._replace(
                    labels={n: v for n, v in sample.labels.items() if v or n != MODEL_NAME}
                )
                for sample in family.samples
                if (key := sample.labels.get(MODEL_NAME, "")) in in_use
                and sample.labels.get("model", in_use[key]) == in_use[key]
            ]
            yield family
        yield from merged(
            {
                k: a.gauges(pooled.recent if pooled else a.window.records())
                for k, a in answers.items()
            }
        )
        yield from merged(self.further_gauges())

    def render(self) -> bytes:
        return generate_latest(self)
