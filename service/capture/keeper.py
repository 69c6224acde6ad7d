"""Chooses the images to keep, and writes them off the request path."""

import io
import json
import logging
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from random import Random
from typing import Any, get_args

from PIL import Image

from service.capture.options import CaptureOptions
from service.capture.shelf import Shelf
from service.core.arrays import Pixels
from service.core.captures import Outcome, Purpose, capture_name
from service.core.errors import DemurError
from service.core.images import FORMATS, to_png

Details = Callable[[], Mapping[str, Any]]

MAX_BACKLOG = 64 * 2**20  # Bytes that may wait for each shelf's writer.

_OVERHEAD = 16_384  # What a waiting image costs besides its own bytes, generously.
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}

logger = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self,
        options: CaptureOptions,
        observe: Callable[[Purpose, Outcome], None],
        random: Random | None = None,
    ) -> None:
        self._audit_rate = options.audit_rate
        self._random = random or Random()
        self._writers: dict[Purpose, _Writer] = {}
        if options.capture:
            # Apart, so that a flood of deferrals cannot crowd the audit out, and so bias it.
            for purpose in get_args(Purpose):
                shelf = Shelf(options.capture / purpose, options.max_capture_bytes // 2)
                self._writers[purpose] = _Writer(shelf, purpose, observe)

    def offer(self, image: bytes | Pixels, deferred: bool, details: Details) -> None:
        """Returns at once. An image drawn for the audit is kept there whether deferred or not."""
        if not self._writers:
            return
        chosen = {"audit": self._random.random() < self._audit_rate, "deferred": deferred}
        if any(chosen.values()):
            now = datetime.now(UTC)
            stem = f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}"
            for purpose, writer in self._writers.items():
                if chosen[purpose]:
                    writer.submit(stem, image, now, details)

    def close(self) -> None:
        """Writes what still waits."""
        for writer in self._writers.values():
            writer.close()


def check_capture_folder(options: CaptureOptions) -> None:
    if options.capture is None:
        return
    try:
        for purpose in get_args(Purpose):
            Shelf(options.capture / purpose, options.max_capture_bytes).open()
    except OSError as error:
        raise DemurError(
            f"Cannot write to --capture {options.capture}: {error.strerror}."
        ) from error


class _Writer:
    def __init__(
        self, shelf: Shelf, purpose: Purpose, observe: Callable[[Purpose, Outcome], None]
    ) -> None:
        self._shelf = shelf
        self._purpose: Purpose = purpose
        self._observe = observe
        self._thread = ThreadPoolExecutor(1, f"demur-{purpose}")
        self._backlog = 0
        self._counting = threading.Lock()
        self._last: Outcome = "kept"

    def submit(self, stem: str, image: bytes | Pixels, time: datetime, details: Details) -> None:
        with self._counting:
            if self._backlog >= MAX_BACKLOG:  # Whatever its size, so as to favour none.
                self._observe(self._purpose, "backlog")
                return
            self._backlog += _cost(image)
        self._thread.submit(self._write, stem, image, time, details)

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, stem: str, image: bytes | Pixels, time: datetime, details: Details) -> None:
        outcome: Outcome
        try:
            file = image if isinstance(image, bytes) else to_png(image)
            kept = self._shelf.put(self._files(stem, file, time, details))
            outcome, problem = (
                "kept" if kept else "quota",
                "its half of --max-capture-bytes is full",
            )
        except Exception as error:  # Whatever it is, it must cost no more than this image.
            outcome, problem = "error", str(error)
        with self._counting:
            self._backlog -= _cost(image)
        if outcome not in ("kept", self._last):
            logger.warning("Not capturing %s images: %s.", self._purpose, problem)
        self._last = outcome
        self._observe(self._purpose, outcome)

    def _files(self, stem: str, image: bytes, time: datetime, details: Details) -> dict[str, bytes]:
        """The record first, so that no image is ever without one."""
        record = {"time": time.isoformat(), "kept_for": self._purpose, **details()}
        return {
            capture_name(stem, self._purpose, "json"): json.dumps(record, indent=1).encode(),
            capture_name(stem, self._purpose, _extension(image)): image,
        }


def _cost(image: bytes | Pixels) -> int:
    return (len(image) if isinstance(image, bytes) else image.nbytes) + _OVERHEAD


def _extension(image: bytes) -> str:
    with Image.open(io.BytesIO(image), formats=FORMATS) as opened:
        kind = opened.format or "image"
    return _EXTENSIONS.get(kind, kind.lower())
