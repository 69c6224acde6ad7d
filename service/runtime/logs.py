"""One line for each event: JSON for a collector, or plain text on a terminal."""

import json
import logging
import os
import threading
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from demur.images.decoding import configure_decoders
from demur.images.files import printable

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_STDERR = 2
_BACKLOG = 10_000  # Lines.
_ATOMIC_WRITE = 4096  # Up to this size, the writes of several workers to a pipe do not interleave.


def configure_logging(level: str) -> None:
    handler = BackgroundHandler(_STDERR)
    handler.setFormatter(TextFormatter() if os.isatty(_STDERR) else JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("demur").setLevel(level.upper())
    logging.captureWarnings(True)
    # No line shows its caller or thread. The logging HOWTO has these switches under "Optimization".
    logging._srcfile = None
    logging.logThreads = logging.logMultiprocessing = False
    configure_decoders()


class JsonFormatter(logging.Formatter):
    """Give a record more fields with `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.event(record))

    def event(self, record: logging.LogRecord) -> dict[str, Any]:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return {name: value for name, value in event.items() if value is not None}


class TextFormatter(JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        event = self.event(record)
        del event["pid"]
        traceback = event.pop("traceback", "").splitlines()
        head = [event.pop(name) for name in ("time", "level", "message")]
        line = " ".join([*head, *(f"{name}={value}" for name, value in event.items())])
        return "\n    ".join(map(printable, [line, *traceback]))


class BackgroundHandler(logging.Handler):
    """Writes from a thread, so that a log which nobody reads loses lines and blocks no request."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque(maxlen=_BACKLOG)
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write, name="demur-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(f"{self.format(record)}\n".encode())

    def close(self) -> None:
        self._closing.set()
        self._writer.join(2)
        super().close()

    def _write(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(0.05)
            while self._lines:
                chunk = self._lines.popleft()
                while self._lines and len(chunk) + len(self._lines[0]) <= _ATOMIC_WRITE:
                    chunk += self._lines.popleft()
                with suppress(OSError):  # A full disk, or a reader that has gone.
                    while chunk:
                        chunk = chunk[os.write(self._descriptor, chunk) :]
