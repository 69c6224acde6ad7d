"""The files through which a machine's workers see each other's metrics.

They may be deleted at any moment, and their disk may be full. A worker's own numbers are in its
memory, so that costs no prediction, and it writes its files again as soon as it can.
"""

import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from uuid import uuid4

from filelock import FileLock

_FOLDER_PREFIX = "demur-metrics-"
_OWNER_LOCK = "supervisor.lock"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedFiles:
    """Where the workers of one app keep their metrics. Other apps there have another prefix."""

    folder: Path
    prefix: str = ""

    def named(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def ending_in(self, suffix: str) -> list[Path]:
        with suppress(OSError):
            return sorted(self.folder.glob(f"{self.prefix}*{suffix}"))
        return []


class SharedMemory:
    """One worker's bytes, mapped to a file of their own whenever the folder allows."""

    def __init__(self, shared: SharedFiles | None, suffix: str, size: int) -> None:
        self.view = memoryview(bytearray(size))
        self.path = shared.named(f"{uuid4().hex}{suffix}") if shared else None
        self._shared = shared
        self._suffix = suffix
        self._mapped = False

    def publish(self) -> bool:
        """Writes the file if it is missing. True if it did: `view` is then a new one."""
        if self.path is None:
            return False
        try:
            if self._mapped and self.path.exists():
                return False
            self._mapped = False
            self.view = _mapped_copy(self.view, self.path)
        except OSError:
            return False
        self._mapped = True
        return True

    def append(self, lines: Iterable[str]) -> bool:
        """To the file, after the mapped bytes. False if they may not all be there."""
        if self.path is None or not self._mapped:
            return False
        try:
            with self.path.open("r+b") as file:  # Which would not make a deleted file anew.
                file.seek(0, os.SEEK_END)
                file.write("".join(lines).encode())
        except OSError:
            return False
        return True

    def of_others(self) -> dict[Path, bytes]:
        """The like files of other workers, living or dead, as far as they can be read whole."""
        found = {}
        for path in self._shared.ending_in(self._suffix) if self._shared else []:
            with suppress(OSError):
                if path != self.path and len(content := path.read_bytes()) >= len(self.view):
                    found[path] = content
        return found


def _mapped_copy(content: memoryview, path: Path) -> memoryview:
    try:
        with path.open("x+b") as file:
            file.write(content)  # Not sparse: a full disk would then kill a later write.
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), len(content)))
    except OSError:
        path.unlink(missing_ok=True)
        raise


class MetricsFolder:
    """The temporary folder of one `demur serve`. Its lock tells it from one that a kill left."""

    def __init__(self) -> None:
        self.path = _temporary_files() / f"{_FOLDER_PREFIX}{uuid4().hex}"
        self._lock = FileLock(self.path / _OWNER_LOCK, blocking=False)
        self._failing = False

    def __enter__(self) -> Self:
        for lock in SharedFiles(self.path.parent, _FOLDER_PREFIX).ending_in(f"/{_OWNER_LOCK}"):
            with suppress(OSError):  # It is in use, or another user's.
                FileLock(lock, blocking=False).acquire().lock.release()
                shutil.rmtree(lock.parent)
        self.restore()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def restore(self) -> None:
        try:
            if not (self._lock.is_locked and Path(self._lock.lock_file).exists()):
                self._lock.release()
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                self._lock.acquire()
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Each worker's metrics are its own until this is mended: %s", error)
            self._failing = True


def _temporary_files() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except OSError:  # No folder can be written just now.
        return Path(os.environ.get("TMPDIR", "/tmp"))
