"""Metrics that compare the answers with the calibration images of the model in use."""

from collections.abc import Iterator
from operator import attrgetter
from random import Random

from prometheus_client.core import Metric

from service.core.decisions import Prediction
from service.core.predictor import Predictor
from service.monitoring.baseline import SCORES, Baseline, Comparison
from service.monitoring.classes import ClassLabels
from service.monitoring.drift import EDGES
from service.monitoring.gauges import model_gauges, recent_gauges
from service.monitoring.instruments import Instruments
from service.monitoring.window import Records, Window

_scores_of = attrgetter(*SCORES)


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
    def __init__(self, predictor: Predictor, counters: ComparisonCounters, window: Window) -> None:
        rows, classes = predictor.calibration.rows, predictor.manifest.classes
        labels = ClassLabels(classes, rows.predicted)
        self.model = predictor.id
        self._counters = counters
        self._window = window
        self._baseline = Baseline(rows, predictor.promises, classes, Random())
        self._percentiles = [counters.percentiles(self.model, score) for score in SCORES]
        self._classes = [counters.classes(self.model, label) for label in labels.by_index]
        self._model_gauges = list(model_gauges(predictor, labels))
        self._promised_ood_rate = predictor.promises.ood_rate.rate
        window.restart(self.model)

    def answered(self, prediction: Prediction) -> Comparison | None:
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
        yield from recent_gauges(recent, self._promised_ood_rate)
