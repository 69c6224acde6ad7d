"""One folder of captured files, within a quota that all workers share."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

RECOUNT_AFTER = 10.0  # Seconds. People empty the folder without telling the service.

_BLOCK = 4096  # A file takes whole blocks, which for small images is most of what it takes.


class Shelf:
    """A full shelf takes nothing more; it never deletes what people may not have seen yet.

    Its lock and its ledger lie beside it, so that the folder itself can be moved away at any time.
    """

    def __init__(self, folder: Path, quota: int) -> None:
        self._folder = folder
        self._quota = quota
        self._lock = FileLock(folder.with_name(f".{folder.name}.lock"), timeout=10)
        self._ledger = folder.with_name(f".{folder.name}.bytes")
        self._counted_at = -RECOUNT_AFTER

    def open(self) -> None:
        """Raises OSError if the folder cannot be written."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._ledger.touch()

    def put(self, files: Mapping[str, bytes]) -> bool:
        """False when the quota is used up. Each file appears whole, in the order given."""
        size = sum(_on_disk(len(content)) for content in files.values())
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            used = self._used(size)
            if used + size > self._quota:
                return False
            self._ledger.write_text(str(used + size))  # First, so that a kill can only overcount.
            self._write(files)
        return True

    def _used(self, wanted: int) -> int:
        with suppress(OSError, ValueError):  # A kill can leave the ledger empty.
            used = int(self._ledger.read_text())
            counted_lately = time.monotonic() - self._counted_at < RECOUNT_AFTER
            if counted_lately or (self._counted_at > 0 and used + wanted <= self._quota):
                return used
        used = self._count()
        self._counted_at = time.monotonic()
        self._ledger.write_text(str(used))
        return used

    def _count(self) -> int:
        total = 0
        for parent, _, names in os.walk(self._folder):
            for name in names:
                with suppress(OSError):  # Somebody is sorting right now.
                    total += _on_disk(Path(parent, name).stat().st_size)
        return total

    def _write(self, files: Mapping[str, bytes]) -> None:
        partial = self._folder / ".partial"  # One name is enough under the lock, and heals a kill.
        try:
            for name, content in files.items():
                partial.write_bytes(content)
                partial.replace(self._folder / name)
        except OSError:
            for path in (partial, *(self._folder / name for name in files)):
                path.unlink(missing_ok=True)
            raise


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
