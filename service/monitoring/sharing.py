"""The folder through which the workers of one machine share their metrics."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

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
