"""Gauges worked out at each scrape, by the worker that answers it.

None is stored, so none can outlive its worker or its model.
"""

from collections.abc import Iterator, Mapping
from itertools import islice

from prometheus_client.core import GaugeMetricFamily, Metric

from service.core.predictor import Predictor
from service.core.promises import Promise, Promises
from service.monitoring import drift
from service.monitoring.baseline import SCORES
from service.monitoring.classes import MAX_NAMED, ClassLabels
from service.monitoring.window import Records

MIN_ANSWERS = 100  # Fewer cannot show that the OOD rate is in order.


def model_gauges(predictor: Predictor, classes: ClassLabels) -> Iterator[Metric]:
    """What is served, and the figures that rules would otherwise have to hard-code."""
    info = GaugeMetricFamily(
        "demur_model_info", "1 for the model in use.", labels=["model", "device"]
    )
    info.add_metric([predictor.id, predictor.device], 1)
    yield info
    promises = _bounded(predictor.promises)
    yield _by(
        "promise",
        "promised_rate",
        "The rate in force, for traffic like the calibration images.",
        {name: promise.rate for name, promise in promises.items()},
    )
    yield _by(
        "promise",
        "promise_certified",
        "0 when the calibration images do not certify the rate.",
        {name: promise.certified for name, promise in promises.items()},
    )
    yield _gauge(
        "calibration_images", "Images behind the promises.", len(predictor.calibration.rows)
    )
    yield _by(
        "class",
        "calibration_class_share",
        "Share of the calibration images with this predicted class.",
        classes.calibration_shares,
    )
    yield _by(
        "edge",
        "percentile_diagonal",
        "Share of demur_percentile expected at or below this edge.",
        {str(edge): edge for edge in drift.EDGES.tolist()},
    )
    yield _gauge("noise_scale", "The factor in the noise floor.", drift.NOISE_SCALE)


def recent_gauges(recent: Records, promised_ood_rate: float) -> Iterator[Metric]:
    answers = len(recent)
    yield _gauge("recent_answers", "Answers behind the gauges of drift and accuracy.", answers)
    if not answers:
        return
    distances = drift.distance(drift.cumulative_counts(recent["percentiles"]) / answers)
    floor = drift.noise_floor(recent["variance"].mean(), answers)
    ood_limit = drift.rate_limit(max(promised_ood_rate, recent["ood_chance"].mean()), floor)
    yield _by(
        "score",
        "drift",
        "Distance of recent answers from the calibration images, from 0 to 1.",
        dict(zip(SCORES, distances, strict=True)),
    )
    yield _gauge("drift_noise_floor", "demur_drift below this may be chance.", float(floor))
    yield _gauge(
        "estimated_accuracy", "Mean confidence of recent answers.", recent["confidence"].mean()
    )
    yield _gauge(
        "estimated_accuracy_reliable",
        "0 while OOD flags are high, or recent answers too few to tell.",
        answers >= MIN_ANSWERS and recent["ood"].mean() <= ood_limit,
    )


def _bounded(promises: Promises) -> dict[str, Promise]:
    """Named classes are limited in number, and `class_coverage` stands or falls as one."""
    found = {name: promise for name, label, promise in promises.each() if label is None}
    for label, promise in islice(promises.max_miss.items(), MAX_NAMED):
        found[f"max_miss:{label}"] = promise
    if promises.class_coverage:
        found["class_coverage"] = min(promises.class_coverage.values(), key=lambda p: p.certified)
    return found


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"demur_{name}", meaning, value=float(value))


def _by(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"demur_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
