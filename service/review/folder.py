"""One part of the capture folder, within a disk quota that all workers share."""

import errno
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock

RECOUNT_AFTER = 10.0  # Seconds. People empty the folder without telling the service.

_BLOCK = 4096  # A file takes whole blocks, which for small images is most of what it takes.
_REST = 50  # A long count is followed by so many times its duration without one.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class Usage(NamedTuple):
    used: int = 0
    refused: int = 0  # The size of the last capture, if it was not kept.
    failed: int = 0  # 1 if that was for the disk, and not for the quota.


class CaptureFolder:
    """Its lock and its usage lie beside it, so that it can be moved away at any time."""

    def __init__(self, folder: Path, quota: int) -> None:
        self.path, self.quota = folder, quota
        self._lock = FileLock(folder.with_name(f".{folder.name}.lock"), timeout=10)
        self._usage_file = folder.with_name(f".{folder.name}.bytes")
        self._next_count, self._files = 0.0, 0

    def open(self) -> None:
        """Raises OSError if the folder cannot be written, unless its disk is merely full."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._lock:
                self._save(self._usage() or Usage(self._count()))
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise

    def put(self, files: Mapping[str, bytes]) -> bool:
        """False when the quota is used up. Each file appears whole, in the order given."""
        size = sum(_on_disk(len(content)) for content in files.values())
        with self._lock:
            used = (self._usage() or Usage(self._count())).used
            if used + size > self.quota:
                self._save(Usage(used, size))
                self._recount_soon()
                return False
            self._save(Usage(used + size))  # First, so that a kill can only overcount.
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._write(files)
            except OSError:
                self._save(Usage(used, size, failed=1))
                raise
        return True

    def delete(self, image: Path) -> None:
        """With its record, if they are still there."""
        with self._lock:
            used, *rest = self._usage() or Usage()
            for path in (image, image.with_suffix(".json")):
                with suppress(FileNotFoundError):
                    used -= _on_disk(path.stat().st_size)
                    path.unlink()
            self._save(Usage(max(0, used), *rest))

    def obstacle(self) -> Literal["quota", "disk"] | None:
        """Why it took no image when any worker last tried, if that still holds."""
        if not (usage := self._usage()):
            with suppress(OSError):
                self.open()
        if not usage or usage.failed or not os.access(self._usage_file, os.W_OK):
            return "disk"
        if usage.used + usage.refused <= self.quota:
            return None
        self._recount_soon()
        return "quota"

    def fullness(self) -> float:
        """The share of the quota that is used, or wanted. No huge image can empty the folder."""
        usage = self._usage() or Usage()
        return (usage.used + min(usage.refused, self.quota / 10)) / self.quota

    def images(self) -> int:
        """About how many it holds, by a count of late."""
        if time.monotonic() >= self._next_count:
            self._next_count = time.monotonic() + RECOUNT_AFTER
            self._recount()
        return self._files // 2

    def _recount(self) -> None:
        """Writers go on meanwhile, and what they add may be counted twice until the next time."""
        started, before, counted = time.monotonic(), self._usage() or Usage(), self._count()
        with suppress(OSError), self._lock:
            now = self._usage() or Usage()
            self._save(now._replace(used=counted + max(0, now.used - before.used)))
        self._next_count = max(self._next_count, started + _REST * (time.monotonic() - started))

    def _recount_soon(self) -> None:
        if time.monotonic() >= self._next_count:
            self._next_count = time.monotonic() + RECOUNT_AFTER
            threading.Thread(target=self._recount, name="demur-recount", daemon=True).start()

    def _usage(self) -> Usage | None:
        with suppress(OSError, ValueError, TypeError):
            if numbers := self._usage_file.read_text().split():
                return Usage(*map(int, numbers))
        return None

    def _save(self, usage: Usage) -> None:
        """In place, which a full disk allows."""
        with os.fdopen(os.open(self._usage_file, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(" ".join(f"{number:20}" for number in usage))

    def _count(self) -> int:
        total = files = 0
        for parent, _, names in os.walk(self.path):
            files += len(names)
            for name in names:
                with suppress(OSError):  # Somebody is sorting right now.
                    total += _on_disk(Path(parent, name).stat().st_size)
        self._files = files
        return total

    def _write(self, files: Mapping[str, bytes]) -> None:
        partial = self.path / ".partial"  # One name is enough under the lock, and heals a kill.
        try:
            for name, content in files.items():
                partial.write_bytes(content)
                partial.replace(self.path / name)
        except OSError:
            for path in (partial, *(self.path / name for name in files)):
                path.unlink(missing_ok=True)
            raise


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
