"""Counters and histograms that add up over a machine's workers. Their names start with `demur_`."""

import json
import mmap
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from demur.service.core.tensors import Floats

Key = tuple[str, ...]  # A metric's name, and then its labels' values.

_PAGE_CELLS = 8192


@dataclass(frozen=True)
class SharedFiles:
    """Where the workers of one app keep their metrics. Other apps there have another prefix."""

    folder: Path
    prefix: str = ""

    def named(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def ending_in(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob(f"{self.prefix}*{suffix}"))


class SharedCounters:
    """The numbers behind counters and histograms, where any worker's scrape can add them up.

    Each worker writes pages of its own. They outlive it, so that no counter falls. An answer
    changes some thirty numbers, which with prometheus_client's own multiprocess values is an eighth
    of what a small model's answer costs.
    """

    def __init__(self, shared: SharedFiles | None) -> None:
        self._shared = shared
        self._pages = [_Page(shared)]
        self._lock = Lock()

    def allocate(self, key: Key, size: int) -> "memoryview[float]":
        with self._lock:
            if self._pages[-1].used + size > _PAGE_CELLS:
                self._pages.append(_Page(self._shared))
            return self._pages[-1].allocate(key, size)

    def totals(self) -> dict[Key, Floats]:
        totals: dict[Key, Floats] = {}
        for key, values in _read_all(self._shared) if self._shared else self._own():
            totals[key] = totals.get(key, 0) + values
        return totals

    def _own(self) -> list[tuple[Key, Floats]]:
        with self._lock:
            return [(key, np.array(cells)) for page in self._pages for key, cells in page.series]


class _Page:
    """When shared, a mapped file of doubles, beside an index that has a line for each series."""

    def __init__(self, shared: SharedFiles | None) -> None:
        self.used = 0
        self.series: list[tuple[Key, memoryview[float]]] = []
        self._index: Path | None = None
        self._cells = memoryview(bytearray(8 * _PAGE_CELLS)).cast("d")
        if shared:
            with suppress(OSError):  # A metric is not worth a failed prediction.
                self._share(shared.named(f"{uuid4().hex}.cells"))

    def allocate(self, key: Key, size: int) -> "memoryview[float]":
        start, self.used = self.used, self.used + size
        self.series.append((key, cells := self._cells[start : self.used]))
        if self._index:
            with suppress(OSError), self._index.open("a") as index:
                index.write(f"\n{json.dumps([key, start, self.used])}")
        return cells

    def _share(self, path: Path) -> None:
        path.write_bytes(self._cells)  # Not sparse: a full disk would then kill a later write.
        with path.open("r+b") as file:
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._index = path.with_suffix(".index")


def _read_all(shared: SharedFiles) -> Iterator[tuple[Key, Floats]]:
    for index in shared.ending_in(".index"):
        values = np.fromfile(index.with_suffix(".cells"))
        for line in index.read_text().splitlines():
            with suppress(ValueError):  # Half written, or cut short by a kill.
                key, start, end = json.loads(line)
                yield tuple(key), values[start:end]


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

    def __init__(self, shared: SharedCounters) -> None:
        self._shared = shared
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
        for key, cells in sorted(self._shared.totals().items()):
            series.get(key[0], {})[key[1:]] = cells
        return [_family(name, self._declared[name], series[name]) for name in series]

    def _allocate(self, name: str, values: Iterable[object], size: int) -> "memoryview[float]":
        return self._shared.allocate((name, *map(str, values)), size)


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
