"""Work that a later fit need not repeat, found by content."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from demur.errors import DemurError


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "demur"


def fingerprint(parts: Iterable[bytes | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]


class Cache:
    """A folder that may be deleted at any time between fits."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DemurError(
                f"Cannot make the cache {folder}: {error.strerror}. Choose another --cache."
            ) from error

    def read(self, name: str) -> bytes | None:
        path = self.folder / name
        return path.read_bytes() if path.exists() else None

    def write(self, name: str, content: bytes) -> None:
        partial = self.folder / f"{name}.{os.getpid()}.partial"
        partial.write_bytes(content)
        partial.replace(self.folder / name)

    def table(self, name: str) -> "closing[Table]":
        return closing(Table(self.folder / f"{name}.sqlite"))


class Table:
    """One value for each image, under the image's digest."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=60)
        self._database.execute("PRAGMA synchronous = OFF")
        self._database.execute("CREATE TABLE IF NOT EXISTS t (key BLOB PRIMARY KEY, value BLOB)")

    def get(self, key: bytes) -> bytes | None:
        row = self._database.execute("SELECT value FROM t WHERE key = ?", (key,)).fetchone()
        return None if row is None else bytes(row[0])

    def update(self, values: Mapping[bytes, bytes]) -> None:
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO t VALUES (?, ?)", values.items())

    def close(self) -> None:
        self._database.close()
