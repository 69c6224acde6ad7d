"""The latest answers of all workers, for the gauges that need no Prometheus.

Each worker writes a ring of its own, in a mapped file when there are several, and a scrape merges
them. So nothing is locked, and what a killed worker answered counts until it is no longer recent.
"""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from service.core.decisions import Prediction
from service.monitoring.baseline import SCORES, Comparison

MAX_ANSWERS = 1000
MAX_AGE_SECONDS = 6 * 3600

Records = NDArray[Any]

_RECORD = np.dtype(
    [
        ("percentiles", "f8", len(SCORES)),
        ("variance", "f8"),
        ("ood_chance", "f8"),
        ("ood", "f8"),
        ("confidence", "f8"),
        ("model", "u8"),
        ("time", "f8"),  # Written last; zero in an empty slot.
    ]
)


class Window:
    def __init__(self, shared_folder: Path | None) -> None:
        self._folder = shared_folder
        self._ring: Records = np.zeros(MAX_ANSWERS, _RECORD)
        if shared_folder:
            path = shared_folder / f"{os.getpid()}-{uuid4().hex}.window"
            self._ring = np.asarray(np.memmap(path, _RECORD, "w+", shape=MAX_ANSWERS))
        self._model = 0
        self._added = 0

    def restart(self, model: str) -> None:
        """A reload also empties the rings that dead workers left. A worker's start does not."""
        self._ring["time"] = 0
        if self._model and self._folder:
            for path in self._folder.glob("*.window"):
                with suppress(ValueError):  # A starting worker has yet to give it its size.
                    np.memmap(path, _RECORD, "r+")["time"] = 0
        self._model = zlib.crc32(model.encode())

    def add(self, prediction: Prediction, comparison: Comparison) -> None:
        self._ring[self._added % MAX_ANSWERS] = (
            comparison.percentiles,
            comparison.variance,
            comparison.ood_chance,
            prediction.ood,
            prediction.confidence,
            self._model,
            time.time(),
        )
        self._added += 1

    def records(self) -> Records:
        """Every worker's ring, empty slots and all."""
        if self._folder:
            return np.concatenate([np.fromfile(p, _RECORD) for p in self._folder.glob("*.window")])
        return self._ring.copy()

    def latest(self, records: Records) -> Records:
        """The recent answers of this worker's model, whichever worker gave them."""
        recent = records["time"] > time.time() - MAX_AGE_SECONDS
        return newest(records[recent & (records["model"] == self._model)])


def no_records() -> Records:
    return np.zeros(0, _RECORD)


def newest(records: Records) -> Records:
    return np.sort(records, order="time")[-MAX_ANSWERS:]
