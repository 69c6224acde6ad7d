"""A camera's folder: which of its files are new, and when each has been written completely."""

import hashlib
import os
import signal
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import watchfiles

from demur.errors import DemurError
from demur.images.files import as_text, files_below, is_searched, real_path

PATIENCE = 10  # A file that looks unfinished is waited for so many times as long as another.
RESCAN = 60  # Seconds. The system drops events in a burst, and sends none for a network share.
MAX_AWAY = 100_000  # The latest so many answered files are awaited while a folder seems away.
_TICK = 100  # Milliseconds.

_PNG_START, _PNG_END = b"\x89PNG", b"IEND\xaeB`\x82"


class Arrival(NamedTuple):
    path: Path
    stamp: str
    is_overdue: bool  # Its writer is taken to have given up, so it is answered as it is.


def stamp_of(path: Path) -> str | None:
    """Writing changes it, and renaming does not. None for what is no plain file."""
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}"
    return None


def source_of(path: Path) -> str:
    return as_text(os.path.abspath(path))  # noqa: PTH100 (pathlib's keeps any "..")


def lacks_its_end(content: bytes) -> bool:
    """Any other file that is cut short fails to decode, but a PNG's last bytes hold no pixels."""
    return content.startswith(_PNG_START) and content.rfind(_PNG_END) < 0


class WatchedFolder:
    """It remembers only the files that are still there, so it can run for years."""

    def __init__(
        self,
        folder: Path,
        skipped: Iterable[Path | None],
        settle: float,
        warn: Callable[[str], None],
    ) -> None:
        if not folder.is_dir():
            raise DemurError(f"--watch {folder} is not a folder.")
        self._folder, self._settle, self._warn = folder, settle, warn
        self._real = real_path(folder)
        self._barred = frozenset(real_path(each) for each in skipped if each)
        self._stamps: dict[str, str] = {}  # Of the answered files, by source.
        self._sources: dict[str, str] = {}  # The reverse.
        self._digests: dict[str, str | None] = {}  # Their SHA-256, by source.
        self._waiting: dict[Path, tuple[str, float]] = {}  # A stamp, and since when it has held.
        self._unfinished: set[Path] = set()

    def resume(self, answered: Iterable[tuple[str, str, str | None]]) -> None:
        """From the sources, stamps and digests in a record."""
        present = {source_of(path): stamp_of(path) for path in self._files(self._folder)}
        stamps = set(present.values())
        if not present:  # A share that is not mounted yet looks empty.
            answered = deque(answered, MAX_AWAY)
        for source, stamp, digest in answered:
            if not present or stamp in stamps or _same_writing(present.get(source), stamp):
                self._stamps[source], self._digests[source] = stamp, digest
                if stamp in stamps:
                    self._sources[stamp] = source

    def batches(self, size: int, poll: bool) -> Iterator[list[Arrival]]:
        """Until SIGINT or SIGTERM. A file comes again unless `mark_answered` is told of it."""
        with _stop_signal() as stop:
            while not stop.is_set():
                if (identity := self._identity()) is None:
                    stop.wait(_TICK / 1000)
                else:
                    yield from self._batches_while(identity, size, poll, stop)

    def _batches_while(
        self, identity: tuple[int, int], size: int, poll: bool, stop: threading.Event
    ) -> Iterator[list[Arrival]]:
        """No events come from another folder, or a share, that takes this one's place."""
        next_scan = 0.0
        for changed in self._changes(poll, stop):
            if self._identity() != identity:
                return
            if time.monotonic() >= next_scan:  # Only once events flow, so that none is missed.
                self.scan()
                next_scan = time.monotonic() + RESCAN
            self.notice(changed)
            ready = self.ready()
            for start in range(0, len(ready), size):
                if not stop.is_set():
                    yield ready[start : start + size]

    def _identity(self) -> tuple[int, int] | None:
        with suppress(OSError):
            return (status := self._real.stat()).st_dev, status.st_ino
        return None

    def _changes(self, poll: bool, stop: threading.Event) -> Iterator[list[Path]]:
        try:
            for changes in watchfiles.watch(
                self._real,
                watch_filter=None,
                debounce=_TICK,
                rust_timeout=_TICK,
                yield_on_timeout=True,
                stop_event=stop,
                force_polling=poll or None,
                ignore_permission_denied=True,
            ):
                yield [Path(name).relative_to(self._real) for _, name in changes]
        except (OSError, RuntimeError) as error:
            raise DemurError(f"Cannot watch {self._folder}: {error}") from error

    def scan(self) -> None:
        found = list(files_below(self._folder, self._barred))
        for path, error in found:
            if error:
                self._warn(f"{as_text(path)}: {error}")
            else:
                self._consider(path)
        # A share that is away looks empty, or cannot be read. Its latest files will come back.
        present = {source_of(path) for path, error in found if not error}
        unread = tuple(source_of(path) + os.sep for path, error in found if error)
        away = (source for source in self._stamps if not present or source.startswith(unread))
        known = present.union(deque(away, MAX_AWAY))
        self._stamps = {s: stamp for s, stamp in self._stamps.items() if s in known}
        self._sources = {stamp: s for stamp, s in self._sources.items() if s in known}
        self._digests = {s: digest for s, digest in self._digests.items() if s in known}

    def notice(self, changed: Sequence[Path]) -> None:
        """The paths are relative to the folder."""
        for name in changed:
            is_barred = any((self._real / name).is_relative_to(each) for each in self._barred)
            if name.parts and not is_barred and is_searched(name):
                path = self._folder / name
                for file in self._files(path) if os.path.isdir(path) else [path]:  # noqa: PTH112
                    self._consider(file)
        for path in (self._folder / name for name in changed):
            # The next file may get a deleted one's number, and must not pass for it renamed.
            stamp = self._stamps.get(source := source_of(path), "")
            if self._sources.get(stamp) == source and stamp_of(path) is None:
                del self._sources[stamp]

    def ready(self) -> list[Arrival]:
        """The files that have not changed for long enough, in the order of their writing."""
        now, ready = time.monotonic(), []
        for path in list(self._waiting):
            self._consider(path)
        for path, (stamp, since) in self._waiting.items():
            is_overdue = now - since >= PATIENCE * self._settle
            if is_overdue or (now - since >= self._settle and path not in self._unfinished):
                ready.append(Arrival(path, stamp, is_overdue))
        return sorted(ready, key=lambda each: (int(each.stamp.rpartition(":")[2]), each.path))

    def mark_answered(self, path: Path, stamp: str, digest: str | None) -> None:
        source = source_of(path)
        self._digests[source] = digest
        self._stamps[source], self._sources[stamp] = stamp, source

    def mark_unfinished(self, path: Path) -> None:
        self._unfinished.add(path)

    def _consider(self, path: Path) -> None:
        stamp = stamp_of(path)
        if stamp is None or self._is_answered(path, stamp):
            self._waiting.pop(path, None)
            self._unfinished.discard(path)
        elif path not in self._waiting or self._waiting[path][0] != stamp:
            self._waiting[path] = stamp, time.monotonic()
            self._unfinished.discard(path)

    def _is_answered(self, path: Path, stamp: str) -> bool:
        earlier = self._sources.get(stamp)
        if earlier and stamp_of(Path(earlier)) != stamp:  # It was renamed, and is no second link.
            self.mark_answered(path, stamp, self._digests.get(earlier))
        if not _same_writing(self._stamps.get(source := source_of(path)), stamp):
            return False
        if self._stamps[source] != stamp or stamp not in self._sources:
            # It was away. A camera with no clock gives its next bitmap the same size and time.
            if _digest_of(path) != self._digests.get(source):
                del self._stamps[source]
                return False
            self.mark_answered(path, stamp, self._digests[source])
        return True

    def _files(self, folder: Path) -> Iterator[Path]:
        return (path for path, error in files_below(folder, self._barred) if not error)


def _digest_of(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _same_writing(first: str | None, second: str) -> bool:
    """A network share may number its files anew each time that it is mounted."""
    return first is not None and first.partition(":")[2] == second.partition(":")[2]


@contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    """The batch in hand is finished, so that every answer in the record is also printed."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: stop.set()) for number in numbers]
    try:
        yield stop
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
