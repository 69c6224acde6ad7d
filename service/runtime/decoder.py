"""Decodes images in two lanes, so that photos hold up no small images and fit in memory."""

import asyncio
import time
from functools import partial

from service.core.arrays import Pixels
from service.core.errors import InputError
from service.core.images import DecodeRule, decode, open_image
from service.core.quotas import available_cores
from service.runtime.admission import check_wait
from service.runtime.limits import Limits
from service.runtime.memory import Budget
from service.runtime.observer import Observer
from service.runtime.pace import Pace
from service.runtime.threads import Threads

SMALL_AREA = 2_100_000  # A full-HD frame is small.

# An image within all of these takes about as long to decode as a trip to a thread.
_TINY_BYTES = 8192
_TINY_AREA = 128 * 128
_TINY_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_DEFLATED_CHUNKS = (b"zTXt", b"iTXt", b"iCCP")  # Of a PNG. They can grow a thousandfold.


class Decoder:
    def __init__(self, limits: Limits, observer: Observer, may_block: bool = False) -> None:
        self._limits = limits
        self._observer = observer
        self._may_block = may_block
        self._small = Threads("decode", max(2, available_cores()))
        self._small_pace = Pace()
        self._large = Threads("decode-large", available_cores())
        # Large images differ a hundredfold, so they are timed by the bytes that they need.
        self._large_pace = Pace(seconds=0.2, units=100_000_000)
        self._large_backlog = 0  # Those bytes, each weighted by the part of the lane it occupies.
        self._memory = Budget(limits.max_decode_bytes)

    @property
    def seconds_per_image(self) -> float:
        """What a small image adds to the wait of those behind it."""
        return self._small_pace.seconds / self._small.count

    @property
    def longest_job(self) -> float:
        return max(self._small.longest_job, self._large.longest_job)

    def share(self) -> asyncio.Semaphore:
        """One batch request's places in the large lane."""
        return asyncio.Semaphore(self._large.count)

    async def decode(
        self, data: bytes, rule: DecodeRule, share: asyncio.Semaphore | None = None
    ) -> Pixels:
        """A lone large image is refused if its lane is full. A batch's waits for its `share`."""
        if self._may_block and (pixels := self._decode_if_tiny(data, rule)) is not None:
            return pixels
        outcome = await self._small.run(partial(self._decode_if_small, data, rule))
        if not isinstance(outcome, int):
            return outcome
        if share is not None:
            async with share:
                return await self._queue_large(data, rule, outcome)
        check_wait(self._large_backlog * self._large_pace.seconds, self._limits.acceptable_wait)
        return await self._queue_large(data, rule, outcome)

    def close(self) -> None:
        self._small.close()
        self._large.close()

    def _decode_if_tiny(self, data: bytes, rule: DecodeRule) -> Pixels | None:
        if len(data) > _TINY_BYTES or not data.startswith(_TINY_SIGNATURES):
            return None
        if any(chunk in data for chunk in _DEFLATED_CHUNKS):
            return None
        started = time.perf_counter()
        with open_image(data, rule, self._limits.max_pixels) as opened:
            if max(opened.area, rule.width * rule.height) > _TINY_AREA:
                return None
            pixels = opened.decode()
        self._record(self._small_pace, started)
        return pixels

    def _decode_if_small(self, data: bytes, rule: DecodeRule) -> Pixels | int:
        """The pixels of a small image, or the memory that a large one needs."""
        started = time.perf_counter()
        with open_image(data, rule, self._limits.max_pixels) as opened:
            if opened.area <= SMALL_AREA:
                pixels = opened.decode()
                self._record(self._small_pace, started)
                return pixels
            if opened.memory > self._limits.max_decode_bytes:
                raise InputError(
                    "too_many_pixels",
                    f"Decoding this image would take {opened.memory:,} bytes, and the limit is "
                    f"{self._limits.max_decode_bytes:,}. Scale it down first.",
                )
            return opened.memory

    async def _queue_large(self, data: bytes, rule: DecodeRule, memory: int) -> Pixels:
        # With at least a thread's part of the budget, a job that has its loan has a thread too.
        loan = max(memory, self._limits.max_decode_bytes // self._large.count)
        work = memory * loan // self._limits.max_decode_bytes
        self._large_backlog += work
        try:
            await self._memory.borrow(loan)
            job = self._large.run(partial(self._decode_large, data, rule, memory))
            # A thread cannot be stopped, so it keeps its loan even if the client has gone.
            job.add_done_callback(lambda _: self._memory.repay(loan))
            return await asyncio.shield(job)
        finally:
            self._large_backlog -= work

    def _decode_large(self, data: bytes, rule: DecodeRule, memory: int) -> Pixels:
        started = time.perf_counter()
        pixels = decode(data, rule, self._limits.max_pixels)
        self._record(self._large_pace, started, memory)
        return pixels

    def _record(self, pace: Pace, started: float, units: int = 1) -> None:
        seconds = time.perf_counter() - started
        pace.record(seconds, units)
        self._observer.stage_took("decode", seconds)
