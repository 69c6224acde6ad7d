"""Counters and histograms that add up over a machine's workers. Their names start with `demur_`."""

import copy
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple, Self, TypeVar

import numpy as np
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from demur.service.monitoring.sharing import SharedFiles, SharedMemory
from demur.tensors import Floats

Key = tuple[str, ...]  # A metric's name, and then its labels' values.

_PAGE_CELLS = 8192
_PAGE_BYTES = 8 * _PAGE_CELLS


class Series:
    def __init__(self, size: int) -> None:
        self.cells = memoryview(bytearray(8 * size)).cast("d")
        self._lock = Lock()

    def move_to(self, cells: "memoryview[float]") -> None:
        with self._lock:
            cells[:] = self.cells
            self.cells = cells


class Counter(Series):
    def __init__(self) -> None:
        super().__init__(1)

    def inc(self, amount: float = 1) -> None:
        with self._lock:
            self.cells[0] += amount


class Histogram(Series):
    def __init__(self, edges: Sequence[float]) -> None:
        """A cell for each edge, one for what lies beyond them, and one for the sum."""
        super().__init__(len(edges) + 2)
        self._edges = edges

    def observe(self, value: float) -> None:
        with self._lock:
            self.cells[bisect_left(self._edges, value)] += 1
            self.cells[-1] += value


AnySeries = TypeVar("AnySeries", bound=Series)


class SharedCounters:
    """The numbers behind counters and histograms, where any worker's scrape can add them up.

    Each worker writes pages of its own. They outlive it, so that no counter falls. An answer
    changes some thirty numbers, which with prometheus_client's own multiprocess values is an eighth
    of what a small model's answer costs.
    """

    def __init__(self, shared: SharedFiles | None) -> None:
        self._shared = shared
        self._pages = [_Page(shared)]
        self._last_read: dict[tuple[Path, Key], Floats] = {}  # It stands in for a file that goes.
        self._lock = Lock()

    def add(self, key: Key, series: AnySeries) -> AnySeries:
        with self._lock:
            if self._pages[-1].used + len(series.cells) > _PAGE_CELLS:
                self._pages.append(_Page(self._shared))
            self._pages[-1].add(key, series)
        return series

    def publish(self) -> None:
        with self._lock:
            for page in self._pages:
                page.publish()

    def totals(self) -> dict[Key, Floats]:
        files = self._pages[0].memory.of_others()
        read = {(path, key): cells for path in files for key, cells in _parse(files[path])}
        with self._lock:
            self._last_read |= read
            own = {page.memory.path for page in self._pages}
            parts = [
                (key, cells) for (path, key), cells in self._last_read.items() if path not in own
            ]
            parts += [part for page in self._pages for part in page.values()]
        totals: dict[Key, Floats] = {}
        for key, cells in parts:
            totals[key] = totals.get(key, 0) + cells
        return totals


class _Entry(NamedTuple):
    key: Key
    start: int
    end: int


class _Page:
    """Its file holds the cells, and after them an index that has a line for each series."""

    def __init__(self, shared: SharedFiles | None) -> None:
        self.used = 0
        self.memory = SharedMemory(shared, ".page", _PAGE_BYTES)
        self._series: dict[_Entry, Series] = {}
        self._unlisted: list[_Entry] = []

    def add(self, key: Key, series: Series) -> None:
        entry = _Entry(key, self.used, self.used + len(series.cells))
        self.used = entry.end
        self._series[entry] = series
        self._place(entry)
        self.publish()

    def values(self) -> list[tuple[Key, Floats]]:
        return [(entry.key, np.array(series.cells)) for entry, series in self._series.items()]

    def publish(self) -> None:
        if self.memory.publish():
            self._unlisted.clear()
            for entry in self._series:
                self._place(entry)
        if self._unlisted and self.memory.append(f"\n{json.dumps(e)}" for e in self._unlisted):
            self._unlisted.clear()

    def _place(self, entry: _Entry) -> None:
        self._series[entry].move_to(self.memory.view.cast("d")[entry.start : entry.end])
        self._unlisted.append(entry)


def _parse(page: bytes) -> Iterator[tuple[Key, Floats]]:
    cells = np.frombuffer(page, count=_PAGE_CELLS)
    for line in page[_PAGE_BYTES:].splitlines():
        with suppress(ValueError):  # Half written, or cut short by a kill or a full disk.
            key, start, end = json.loads(line)
            yield tuple(key), cells[start:end].copy()


class _Declared(NamedTuple):
    meaning: str
    labels: Sequence[str]
    edges: Sequence[float] = ()  # Of a histogram.


class Instruments:
    """`counters` and `histograms` give a function from the labels' values to their series."""

    def __init__(self, shared: SharedCounters) -> None:
        self._shared = shared
        self._declared: dict[str, _Declared] = {}
        self._fixed: dict[str, str] = {}

    def labelled(self, **fixed: str) -> Self:
        """The same, whose series all have these labels too."""
        labelled = copy.copy(self)
        labelled._fixed = fixed
        return labelled

    def counter(self, name: str, meaning: str) -> Counter:
        return self.counters(name, meaning)()

    def histogram(self, name: str, meaning: str, edges: Sequence[float]) -> Histogram:
        return self.histograms(name, meaning, edges)()

    def counters(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        self._declared[name] = _Declared(meaning, (*self._fixed, *labels))
        return cache(lambda *values: self._add(name, values, Counter()))

    def histograms(
        self, name: str, meaning: str, edges: Sequence[float], *labels: str
    ) -> Callable[..., Histogram]:
        self._declared[name] = _Declared(meaning, (*self._fixed, *labels), edges)
        return cache(lambda *values: self._add(name, values, Histogram(edges)))

    def collect(self) -> Iterable[Metric]:
        """What all workers have recorded."""
        series: dict[str, dict[tuple[str, ...], Floats]] = {name: {} for name in self._declared}
        for key, cells in sorted(self._shared.totals().items()):
            series.get(key[0], {})[key[1:]] = cells
        return [_family(name, self._declared[name], series[name]) for name in series]

    def _add(self, name: str, values: Iterable[object], series: AnySeries) -> AnySeries:
        return self._shared.add((name, *self._fixed.values(), *map(str, values)), series)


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
