"""Metrics about what the model answers."""

from typing import get_args

from service.core.decisions import Prediction, Reason
from service.core.predictor import Predictor
from service.monitoring.instruments import Instruments

_NATS = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.3, 4, 7)
_CONFIDENCE = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_OOD_SCORES = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 10, 30, 100)


class AnswerMetrics:
    def __init__(self, make: Instruments) -> None:
        self._model = make.gauge("model_info", "1 for the model in use.", "model", "device")
        self._predictions = make.counter("predictions", "Images answered.")
        self._ood = make.counter("ood", "Images flagged as foreign.")
        self._deferrals = make.counter("deferrals", "Images deferred, for any reason.")
        self._reasons = make.counter(
            "deferral_reasons", "Reasons given for deferring; an image can have several.", "reason"
        )
        self._uncertainty = make.histogram(
            "uncertainty_nats", "The entropy of an answer and its two terms.", _NATS, "term"
        )
        self._confidence = make.histogram("confidence", "The top probability.", _CONFIDENCE)
        self._ood_score = make.histogram("ood_score", "The OOD score.", _OOD_SCORES)
        for reason in get_args(Reason):
            self._reasons.labels(reason)

    def serving(self, predictor: Predictor) -> None:
        self._model.labels(predictor.id, predictor.device).set(1)

    def answered(self, prediction: Prediction) -> None:
        self._predictions.inc()
        if prediction.ood:
            self._ood.inc()
        if prediction.defer:
            self._deferrals.inc()
        for reason in prediction.reasons:
            self._reasons.labels(reason).inc()
        self._uncertainty.labels("total").observe(prediction.total)
        self._uncertainty.labels("mean_entropy").observe(prediction.mean_entropy)
        self._uncertainty.labels("mean_kl").observe(prediction.mean_kl)
        self._confidence.observe(prediction.confidence)
        self._ood_score.observe(prediction.ood_score)
