"""Capture: keeps deferred images, and a random audit sample, within a disk quota."""

import asyncio
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self, get_args

from filelock import FileLock
from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from demur.data.captures import CaptureOutcome, DatabaseOptions, Purpose, capture_name
from demur.errors import DemurError
from demur.images.decoding import identify, to_png
from demur.tensors import Pixels

Details = Callable[[], Mapping[str, Any]]
Register = Callable[[Path, Mapping[str, Any]], None]  # Is told of a kept image, and its record.

WRITE_TIMEOUT = 2.0  # Seconds for which an answer waits until its capture can take a label.

RECOUNT_AFTER = 10.0  # Seconds. People empty the folder without telling the service.

_BLOCK = 4096  # A file takes whole blocks, which for small images is most of what it takes.

MAX_BACKLOG = 64 * 2**20  # Bytes that may wait for each folder's writer.

_OVERHEAD = 16_384  # What a waiting image costs besides its own bytes, generously.
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}

logger = logging.getLogger(__name__)


class CaptureOptions(DatabaseOptions):
    capture: Path | None = Field(
        None, description="keep deferred images, and a random audit sample, in this folder"
    )
    audit_rate: float = Field(
        0.01, ge=0, le=1, description="share of all images that the audit sample draws"
    )
    max_capture_bytes: PositiveInt = Field(
        2**30, description="disk quota of the capture folder, half for each of its two parts"
    )
    review_key: SecretStr | None = Field(
        None, description="turn on /review and /feedback, for whoever has this key"
    )

    @field_validator("review_key", mode="before")
    @classmethod
    def _without_line_break(cls, key: object) -> object:
        return key.strip() or None if isinstance(key, str) else key

    @model_validator(mode="after")
    def _has_something_to_review(self) -> Self:
        if self.review_key and not self.capture:
            raise ValueError("--review-key needs --capture: only captured images can be labelled")
        if self.review_database and not self.review_key:
            raise ValueError("--review-database needs --review-key")
        if self.review_key and self.review_key == getattr(self, "api_key", None):
            raise ValueError("--review-key must differ from --api-key, or any client could label")
        return self


class PendingCapture(NamedTuple):
    id: str
    writes: list[Future[bool]]  # One for each folder: whether the image was kept there.
    likely: bool  # The image before it was kept.


class CaptureSampler:
    """Chooses the images to keep, and writes them off the request path."""

    def __init__(
        self,
        options: CaptureOptions,
        observe: Callable[[Purpose, CaptureOutcome], None],
        random: Random | None = None,
        register: Register | None = None,
    ) -> None:
        self._waits = register is not None
        self._overdue: Future[bool] | None = None
        self._audit_rate = options.audit_rate
        self._random = random or Random()
        self._writers: dict[Purpose, _Writer] = {}
        if options.capture:
            # Apart, so that a flood of deferrals cannot crowd the audit out, and so bias it.
            for purpose in get_args(Purpose):
                folder = CaptureFolder(options.capture / purpose, options.max_capture_bytes // 2)
                self._writers[purpose] = _Writer(folder, purpose, observe, register)

    def offer(
        self, image: bytes | Pixels, deferred: bool, details: Details
    ) -> PendingCapture | None:
        """Returns at once. An image drawn for the audit is kept there whether deferred or not."""
        if not self._writers:
            return None
        chosen = {"audit": self._random.random() < self._audit_rate, "deferred": deferred}
        if not any(chosen.values()):
            return None
        now = datetime.now(UTC)
        stem = f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}"
        writers = [writer for purpose, writer in self._writers.items() if chosen[purpose]]
        writes = [writer.submit(stem, image, now, details) for writer in writers]
        return PendingCapture(stem, writes, any(writer.is_keeping for writer in writers))

    async def capture_id(self, capture: PendingCapture) -> str | None:
        """Under review, only when it can take a label. A stalled disk is waited for only once."""
        if not self._waits:
            return capture.id if capture.likely else None
        if self._overdue and not self._overdue.done():
            return None
        _, late = await asyncio.wait(
            [*map(asyncio.wrap_future, capture.writes)], timeout=WRITE_TIMEOUT
        )
        if late:
            self._overdue = next((write for write in capture.writes if not write.done()), None)
        return capture.id if any(w.done() and w.result() for w in capture.writes) else None

    def flush(self) -> None:
        """Writes what still waits."""
        for writer in self._writers.values():
            writer.flush()


def check_capture_folder(options: CaptureOptions) -> None:
    if options.capture is None:
        return
    try:
        for purpose in get_args(Purpose):
            CaptureFolder(options.capture / purpose, options.max_capture_bytes).open()
    except OSError as error:
        raise DemurError(
            f"Cannot write to --capture {options.capture}: {error.strerror}."
        ) from error


class CaptureFolder:
    """One folder of captured files, within a quota that all workers share.

    A full one takes nothing more; it never deletes what people may not have seen yet. Its lock and
    its count of bytes lie beside it, so that the folder itself can be moved away at any time.
    """

    def __init__(self, folder: Path, quota: int) -> None:
        self.path = folder
        self._quota = quota
        self._lock = FileLock(folder.with_name(f".{folder.name}.lock"), timeout=10)
        self._count_file = folder.with_name(f".{folder.name}.bytes")
        self._counted_at = -RECOUNT_AFTER

    def open(self) -> None:
        """Raises OSError if the folder cannot be written."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._count_file.touch()

    def put(self, files: Mapping[str, bytes]) -> bool:
        """False when the quota is used up. Each file appears whole, in the order given."""
        size = sum(_on_disk(len(content)) for content in files.values())
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock:
            used = self._used(size)
            if used + size > self._quota:
                return False
            # First, so that a kill can only overcount.
            self._count_file.write_text(str(used + size))
            self._write(files)
        return True

    def _used(self, wanted: int) -> int:
        with suppress(OSError, ValueError):  # A kill can leave the file empty.
            used = int(self._count_file.read_text())
            counted_lately = time.monotonic() - self._counted_at < RECOUNT_AFTER
            if counted_lately or (self._counted_at > 0 and used + wanted <= self._quota):
                return used
        used = self._count()
        self._counted_at = time.monotonic()
        self._count_file.write_text(str(used))
        return used

    def _count(self) -> int:
        total = 0
        for parent, _, names in os.walk(self.path):
            for name in names:
                with suppress(OSError):  # Somebody is sorting right now.
                    total += _on_disk(Path(parent, name).stat().st_size)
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


class _Writer:
    def __init__(
        self,
        folder: CaptureFolder,
        purpose: Purpose,
        observe: Callable[[Purpose, CaptureOutcome], None],
        register: Register | None,
    ) -> None:
        self._folder = folder
        self._register = register
        self._purpose: Purpose = purpose
        self._observe = observe
        self._thread = ThreadPoolExecutor(1, f"demur-{purpose}")
        self._backlog = 0
        self._counting = threading.Lock()
        self._last: CaptureOutcome = "kept"

    @property
    def is_keeping(self) -> bool:
        return self._last == "kept" and self._backlog < MAX_BACKLOG

    def submit(
        self, stem: str, image: bytes | Pixels, time: datetime, details: Details
    ) -> Future[bool]:
        with self._counting:
            if self._backlog >= MAX_BACKLOG:  # Whatever its size, so as to favour none.
                self._observe(self._purpose, "backlog")
                dropped = Future[bool]()
                dropped.set_result(False)
                return dropped
            self._backlog += _cost(image)
        return self._thread.submit(self._write, stem, image, time, details)

    def flush(self) -> None:
        self._thread.submit(lambda: None).result()

    def _write(self, stem: str, image: bytes | Pixels, time: datetime, details: Details) -> bool:
        outcome: CaptureOutcome
        try:
            file = image if isinstance(image, bytes) else to_png(image)
            outcome = "kept" if self._keep(stem, file, time, details) else "quota"
            problem = "its half of --max-capture-bytes is full"
        except Exception as error:  # Whatever it is, it must cost no more than this image.
            outcome, problem = "error", str(error).removesuffix(".")
        with self._counting:
            self._backlog -= _cost(image)
        if outcome not in ("kept", self._last):
            logger.warning("Not capturing %s images: %s.", self._purpose, problem)
        self._last = outcome
        self._observe(self._purpose, outcome)
        return outcome == "kept"

    def _keep(self, stem: str, image: bytes, time: datetime, details: Details) -> bool:
        """The record first, so that no image is ever without one."""
        record = {"time": time.isoformat(), "kept_for": self._purpose, **details()}
        name = capture_name(stem, self._purpose, _extension(image))
        files = {capture_name(stem, self._purpose, "json"): json.dumps(record, indent=1).encode()}
        kept = self._folder.put(files | {name: image})
        if kept and self._register:
            self._register(self._folder.path / name, record)
        return kept


def _cost(image: bytes | Pixels) -> int:
    return (len(image) if isinstance(image, bytes) else image.nbytes) + _OVERHEAD


def _extension(image: bytes) -> str:
    with identify(image) as opened:
        kind = opened.format or "image"
    return _EXTENSIONS.get(kind, kind.lower())
