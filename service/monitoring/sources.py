"""Metrics by the `source` that a request names: the one label that comes from clients."""

import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from service.core.decisions import Prediction
from service.monitoring.baseline import Comparison
from service.monitoring.classes import OTHER
from service.monitoring.instruments import Instruments


class SourceNames:
    """The first `limit` sources to come, at any worker, keep their names. The rest share one."""

    def __init__(self, limit: int, shared_folder: Path | None) -> None:
        self._limit = limit
        self._file = shared_folder / "sources.jsonl" if shared_folder else None
        self._named: set[str] = set()

    def label(self, source: str) -> str:
        if source != OTHER and source not in self._named and len(self._named) < self._limit:
            with suppress(OSError):  # A metric is not worth a failed prediction.
                self._enrol(source)
        return source if source in self._named else OTHER

    def _enrol(self, source: str) -> None:
        if self._file is None:
            self._named.add(source)
            return
        with FileLock(self._file.with_suffix(".lock"), timeout=0.1), self._file.open("a+") as file:
            file.seek(0)
            self._named = {json.loads(line) for line in file}
            if source not in self._named and len(self._named) < self._limit:
                file.write(json.dumps(source) + "\n")
                self._named.add(source)


class SourceMetrics:
    def __init__(self, make: Instruments, names: SourceNames) -> None:
        self._names = names
        self._counters = [
            make.counters(f"source_{name}", f"{meaning}, for requests with a source.", "source")
            for name, meaning in (
                ("predictions", "Images answered"),
                ("ood", "Images flagged as foreign"),
                ("deferrals", "Images deferred"),
                ("expected_ood", "OOD flags that calibration images of the same classes would get"),
                ("calibration_variance", "1 / the calibration images of each answer's class"),
            )
        ]

    def answered(self, source: str, prediction: Prediction, comparison: Comparison) -> None:
        # A source may see one class alone, so its noise is that of the class's own few images.
        variance = 1 / max(1, comparison.peers)
        amounts = (1, prediction.ood, prediction.defer, comparison.ood_chance, variance)
        label = self._names.label(source)
        for counter, amount in zip(self._counters, amounts, strict=True):
            counter(label).inc(amount)
