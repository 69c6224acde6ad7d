"""Writes decisions to the record before they are sent, all that are waiting in one commit."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from demur.decisions.record import Decision, RecordWriter
from demur.errors import RecordError, UnavailableError
from demur.service.runtime.decoder import ThreadPool
from demur.tensors import Pixels

WRITE_TIMEOUT = 10  # Seconds.

Unhashed = tuple[Decision, bytes | Pixels | None]  # With its image, if that is known.

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._writer = RecordWriter(folder)
        self._thread = ThreadPool("record", 1)
        self._waiting: list[Unhashed] = []
        self._replies: list[asyncio.Future[None]] = []
        self._writing: asyncio.Task[None] | None = None
        self._is_failing = False
        self._write([])

    async def keep(self, decisions: Iterable[Unhashed]) -> None:
        """Raises UnavailableError unless they are in the record."""
        if self._thread.longest_job > WRITE_TIMEOUT:
            raise _unavailable()
        self._waiting += decisions
        self._replies.append(reply := asyncio.get_running_loop().create_future())
        if not self._writing or self._writing.done():
            self._writing = asyncio.create_task(self._write_all())
        await reply

    async def is_ready(self) -> bool:
        """It tries to write, so that it is ready again with no request to show it."""
        try:
            await self.keep([])
        except UnavailableError:
            return False
        return True

    def close(self) -> None:
        if not self._thread.longest_job:
            self._writer.close()

    async def _write_all(self) -> None:
        while self._replies:
            decisions, replies, self._waiting, self._replies = self._waiting, self._replies, [], []
            is_kept = False
            try:
                async with asyncio.timeout(WRITE_TIMEOUT):
                    is_kept = await self._thread.run(partial(self._write, decisions))
            except TimeoutError:
                logger.error("The record's disk does not answer, so requests fail.")
                self._thread.run(partial(self._write, _as_refused(decisions)))
            finally:
                for reply in (each for each in replies if not each.done()):
                    reply.set_result(None) if is_kept else reply.set_exception(_unavailable())

    def _write(self, decisions: list[Unhashed]) -> bool:
        try:
            self._writer.write([each._replace(sha256=_sha256(image)) for each, image in decisions])
        except RecordError as error:
            if not self._is_failing:
                logger.error("Requests fail until this is mended. %s", error)
            self._is_failing = True
        else:
            if self._is_failing:
                logger.warning("The record can be written again.")
            self._is_failing = False
        return not self._is_failing


def _as_refused(decisions: list[Unhashed]) -> list[Unhashed]:
    """A write that is late may still end, and the record must then say that these were not sent."""
    return [
        (
            Decision(
                each.model,
                each.part,
                error="service_unavailable",
                source=each.source,
                request_id=each.request_id,
            ),
            image,
        )
        for each, image in decisions
        if not each.error
    ]


def _sha256(image: bytes | Pixels | None) -> str | None:
    """Of a file's bytes, or of a tensor's pixels row by row."""
    if image is None:
        return None
    return hashlib.sha256(
        image if isinstance(image, bytes) else np.ascontiguousarray(image).data
    ).hexdigest()


def _unavailable() -> UnavailableError:
    return UnavailableError("fault", "The record of decisions cannot be written.")
