"""What a scrape shows beside the counters: gauges, and the snapshots that replicas add up.

No gauge is stored, so none can outlive its worker or its model.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from prometheus_client.core import GaugeMetricFamily, Metric

from demur.inference.predictor import Predictor
from demur.promises.rates import Promise, Promises
from demur.service.monitoring import drift
from demur.service.monitoring.drift import SCORES, Records, newest_of_each_model, no_records
from demur.tensors import Integers

MODEL_NAME = "model_name"  # The label for a model's key. That of `--model` is left out.
MAX_NAMED = 30
OTHER = "(other)"

MIN_ANSWERS = 100  # Fewer cannot show that the OOD rate is in order.


class ClassLabels:
    """Names the classes most often predicted on the calibration images, and pools the rest."""

    def __init__(self, classes: Sequence[str], predicted: Integers) -> None:
        counts = np.bincount(predicted, minlength=len(classes))
        named = set(np.argsort(-counts, kind="stable")[:MAX_NAMED].tolist())
        self.by_index = [name if index in named else OTHER for index, name in enumerate(classes)]
        images = Counter(self.by_index[index] for index in predicted)
        self.calibration_shares = {label: images[label] / len(predicted) for label in self.by_index}


def model_gauges(predictor: Predictor, classes: ClassLabels) -> Iterator[Metric]:
    """What is served, and the figures that rules would otherwise have to hard-code."""
    info = GaugeMetricFamily(
        "demur_model_info", "1 for the model in use.", labels=["model", "device"]
    )
    info.add_metric([predictor.id, predictor.device], 1)
    yield info
    promises = _bounded(predictor.promises)
    yield labelled_gauge(
        "promise",
        "promised_rate",
        "The rate in force, for traffic like the calibration images.",
        {name: promise.rate for name, promise in promises.items()},
    )
    yield labelled_gauge(
        "promise",
        "promise_certified",
        "0 when the calibration images do not certify the rate.",
        {name: promise.certified for name, promise in promises.items()},
    )
    yield gauge("calibration_images", "Images behind the promises.", len(predictor.familiar))
    yield labelled_gauge(
        "class",
        "calibration_class_share",
        "Share of the calibration images with this predicted class.",
        classes.calibration_shares,
    )
    yield labelled_gauge(
        "edge",
        "percentile_diagonal",
        "Share of demur_percentile expected at or below this edge.",
        {str(edge): edge for edge in drift.EDGES.tolist()},
    )
    yield gauge("noise_scale", "The factor in the noise floor.", drift.NOISE_SCALE)


def recent_gauges(recent: Records, promised_ood_rate: float, classes: int) -> Iterator[Metric]:
    answers = len(recent)
    yield gauge("recent_answers", "Answers behind the gauges of drift and accuracy.", answers)
    if not answers:
        return
    distances = drift.distance(drift.cumulative_counts(recent["percentiles"]) / answers)
    floor = drift.noise_floor(recent["variance"].mean(), answers)
    ood_limit = drift.rate_limit(max(promised_ood_rate, recent["ood_chance"].mean()), floor)
    yield labelled_gauge(
        "score",
        "drift",
        "Distance of recent answers from the calibration images, from 0 to 1.",
        {s: d for s, d in zip(SCORES, distances, strict=True) if classes > 1 or s == "ood_score"},
    )
    yield gauge("drift_noise_floor", "demur_drift below this may be chance.", float(floor))
    if classes == 1:
        return
    yield gauge(
        "estimated_accuracy", "Mean confidence of recent answers.", recent["confidence"].mean()
    )
    yield gauge(
        "estimated_accuracy_reliable",
        "0 while OOD flags are high, or recent answers too few to tell.",
        answers >= MIN_ANSWERS and recent["ood"].mean() <= ood_limit,
    )


def _bounded(promises: Promises) -> dict[str, Promise]:
    """Named classes are limited in number, and `class_coverage` stands or falls as one."""
    found = {name: promise for name, label, promise in promises.each() if label is None}
    for name, by_class in (("max_miss", promises.max_miss), ("max_escape", promises.max_escape)):
        found |= {f"{name}:{label}": p for label, p in islice(by_class.items(), MAX_NAMED)}
    if promises.class_coverage:
        found["class_coverage"] = min(promises.class_coverage.values(), key=lambda p: p.certified)
    return found


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"demur_{name}", meaning, value=float(value))


def labelled_gauge(label: str, name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"demur_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


def merged(by_key: Mapping[str, Iterable[Metric]]) -> Iterator[Metric]:
    """Several models' gauges, as one family for each name."""
    families: dict[str, Metric] = {}
    for key, own in by_key.items():
        for each in own:
            family = families.setdefault(
                each.name, Metric(each.name, each.documentation, each.type)
            )
            for name, labels, value, *_ in each.samples:
                family.add_sample(name, {MODEL_NAME: key} | labels if key else labels, value)
    return iter(families.values())


class Family(NamedTuple):
    name: str
    documentation: str
    type: str


class Series(NamedTuple):
    family: Family
    name: str
    labels: tuple[tuple[str, str], ...]


@dataclass
class MetricsSnapshot:
    """Counters and histograms, which only grow, and the latest answers."""

    counts: dict[Series, float] = field(default_factory=dict)
    recent: Records = field(default_factory=no_records)

    @classmethod
    def of(cls, recorded: Iterable[Metric], recent: Records) -> Self:
        counts = {}
        for metric in recorded:
            family = Family(metric.name, metric.documentation, metric.type)
            for sample in metric.samples:
                counts[Series(family, sample.name, tuple(sample.labels.items()))] = sample.value
        return cls(counts, recent)

    def since(self, earlier: Self) -> Self:
        """Series that have not grown are kept, so that a sum which began again lacks none."""
        counts = {key: value - earlier.counts.get(key, 0) for key, value in self.counts.items()}
        new = self.recent["time"] > earlier.recent["time"].max(initial=0)
        return type(self)(counts, self.recent[new])

    def add(self, other: Self, source_label: Callable[[str], str]) -> None:
        for series, value in other.counts.items():
            labels = tuple((k, source_label(v) if k == "source" else v) for k, v in series.labels)
            series = series._replace(labels=labels)
            self.counts[series] = self.counts.get(series, 0) + value
        self.recent = newest_of_each_model(np.concatenate([self.recent, other.recent]))

    def metrics(self) -> Iterator[Metric]:
        metrics = {series.family: Metric(*series.family) for series in self.counts}
        for series, value in self.counts.items():
            metrics[series.family].add_sample(series.name, dict(series.labels), value)
        return iter(metrics.values())
