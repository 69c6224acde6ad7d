"""Gathers the metrics, summed over the workers when there are several."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


@contextmanager
def shared_between_workers() -> Iterator[None]:
    """Processes started inside keep their metrics in one fresh folder."""
    with TemporaryDirectory(prefix="demur-metrics-") as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]


def shared_folder() -> Path | None:
    folder = os.environ.get(_FOLDER_VARIABLE)
    return Path(folder) if folder else None


def recorded(registry: CollectorRegistry) -> Iterable[Metric]:
    """What all workers have recorded, the dead ones included, so that no counter falls."""
    collector = MultiProcessCollector(None) if shared_folder() else registry
    for metric in collector.collect():
        if metric.name.startswith("demur_"):  # The folder may be that of an app that mounts this.
            # Several workers cannot have these; one worker should look the same.
            metric.samples = [s for s in metric.samples if s.name != f"{metric.name}_created"]
            yield metric
