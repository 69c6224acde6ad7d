"""The numbers behind counters and histograms, where any worker's scrape can add them up.

An answer changes some thirty of them. With prometheus_client's own multiprocess values, that is an
eighth of what a small model's answer costs.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from uuid import uuid4

import numpy as np

from service.core.arrays import Floats

Key = tuple[str, ...]  # A metric's name, and then its labels' values.

_PAGE_CELLS = 8192


class Cells:
    """Each worker writes pages of its own. They outlive it, so that no counter falls."""

    def __init__(self, shared_folder: Path | None) -> None:
        self._folder = shared_folder
        self._pages = [_Page(shared_folder)]
        self._lock = Lock()

    def allocate(self, key: Key, size: int) -> "memoryview[float]":
        with self._lock:
            if self._pages[-1].used + size > _PAGE_CELLS:
                self._pages.append(_Page(self._folder))
            return self._pages[-1].allocate(key, size)

    def totals(self) -> dict[Key, Floats]:
        totals: dict[Key, Floats] = {}
        for key, values in _shared(self._folder) if self._folder else self._own():
            totals[key] = totals.get(key, 0) + values
        return totals

    def _own(self) -> list[tuple[Key, Floats]]:
        with self._lock:
            return [(key, np.array(cells)) for page in self._pages for key, cells in page.series]


class _Page:
    """When shared, a mapped file of doubles, beside an index that has a line for each series."""

    def __init__(self, folder: Path | None) -> None:
        self.used = 0
        self.series: list[tuple[Key, memoryview[float]]] = []
        self._index: Path | None = None
        self._cells = memoryview(bytearray(8 * _PAGE_CELLS)).cast("d")
        if folder:
            with suppress(OSError):  # A metric is not worth a failed prediction.
                self._share(folder / f"{uuid4().hex}.cells")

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


def _shared(folder: Path) -> Iterator[tuple[Key, Floats]]:
    for index in sorted(folder.glob("*.index")):
        values = np.fromfile(index.with_suffix(".cells"))
        for line in index.read_text().splitlines():
            with suppress(ValueError):  # Half written, or cut short by a kill.
                key, start, end = json.loads(line)
                yield tuple(key), values[start:end]
