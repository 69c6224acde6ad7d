"""Renders the metrics, summed over the workers when there are several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

disable_created_metrics()  # Several workers cannot have them; one worker should look the same.


@contextmanager
def shared_between_workers() -> Iterator[None]:
    """Processes started inside keep their metrics in one fresh folder."""
    with TemporaryDirectory(prefix="demur-metrics-") as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]


def render(registry: CollectorRegistry) -> bytes:
    if _FOLDER_VARIABLE in os.environ:
        registry = CollectorRegistry()
        MultiProcessCollector(registry)
    return generate_latest(registry)
