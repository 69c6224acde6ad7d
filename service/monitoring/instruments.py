"""Counters and histograms, with names that start with `demur_`."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from threading import Lock
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from service.core.arrays import Floats
from service.monitoring.cells import Cells


class Counter:
    def __init__(self, cells: "memoryview[float]") -> None:
        self._cells = cells
        self._lock = Lock()

    def inc(self, amount: float = 1) -> None:
        with self._lock:
            self._cells[0] += amount


class Histogram:
    def __init__(self, cells: "memoryview[float]", edges: Sequence[float]) -> None:
        """A cell for each edge, one for what lies beyond them, and one for the sum."""
        self._cells = cells
        self._edges = edges
        self._lock = Lock()

    def observe(self, value: float) -> None:
        with self._lock:
            self._cells[bisect_left(self._edges, value)] += 1
            self._cells[-1] += value


class _Declared(NamedTuple):
    meaning: str
    labels: Sequence[str]
    edges: Sequence[float] = ()  # Of a histogram.


class Instruments:
    """`counters` and `histograms` give a function from the labels' values to their series."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._declared: dict[str, _Declared] = {}

    def counter(self, name: str, meaning: str) -> Counter:
        return self.counters(name, meaning)()

    def histogram(self, name: str, meaning: str, edges: Sequence[float]) -> Histogram:
        return self.histograms(name, meaning, edges)()

    def counters(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        self._declared[name] = _Declared(meaning, labels)
        return cache(lambda *values: Counter(self._allocate(name, values, 1)))

    def histograms(
        self, name: str, meaning: str, edges: Sequence[float], *labels: str
    ) -> Callable[..., Histogram]:
        self._declared[name] = _Declared(meaning, labels, edges)
        return cache(lambda *values: Histogram(self._allocate(name, values, len(edges) + 2), edges))

    def collect(self) -> Iterable[Metric]:
        """What all workers have recorded."""
        series: dict[str, dict[tuple[str, ...], Floats]] = {name: {} for name in self._declared}
        for key, cells in sorted(self._cells.totals().items()):
            series.get(key[0], {})[key[1:]] = cells
        return [_family(name, self._declared[name], series[name]) for name in series]

    def _allocate(self, name: str, values: Iterable[object], size: int) -> "memoryview[float]":
        return self._cells.allocate((name, *map(str, values)), size)


def _family(name: str, declared: _Declared, series: dict[tuple[str, ...], Floats]) -> Metric:
    if not declared.edges:
        counters = CounterMetricFamily(f"demur_{name}", declared.meaning, labels=declared.labels)
        for values, cells in series.items():
            counters.add_metric(values, float(cells[0]))
        return counters
    histograms = HistogramMetricFamily(f"demur_{name}", declared.meaning, labels=declared.labels)
    bounds = [*map(floatToGoString, declared.edges), "+Inf"]
    for values, cells in series.items():
        buckets = list(zip(bounds, cells[:-1].cumsum().tolist(), strict=True))
        histograms.add_metric(values, buckets, float(cells[-1]))
    return histograms
