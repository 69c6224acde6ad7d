"""Metrics as a value that can be sent to another machine, and added up there."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from prometheus_client.core import Metric

from service.monitoring.window import Records, newest, no_records


class Family(NamedTuple):
    name: str
    documentation: str
    type: str


class Series(NamedTuple):
    family: Family
    name: str
    labels: tuple[tuple[str, str], ...]


@dataclass
class Tally:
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
        self.recent = newest(np.concatenate([self.recent, other.recent]))

    def metrics(self) -> Iterator[Metric]:
        metrics = {series.family: Metric(*series.family) for series in self.counts}
        for series, value in self.counts.items():
            metrics[series.family].add_sample(series.name, dict(series.labels), value)
        return iter(metrics.values())
