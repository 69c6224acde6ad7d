"""Decodes images in two thread pools, so that photos hold up no small images and fit in memory."""

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from PIL import Image

from demur.errors import InputError
from demur.images.decoding import DecodeRule, decode, open_image
from demur.inference.devices import available_cores
from demur.service.monitoring.metrics import TrafficMetrics
from demur.service.runtime.admission import LatencyEstimate, Limits, check_wait
from demur.tensors import Pixels

SMALL_AREA = 2_100_000  # A full-HD frame is small.

# An image within all of these takes about as long to decode as a trip to a thread.
_TINY_BYTES = 8192
_TINY_AREA = 128 * 128
_TINY_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
_DEFLATED_CHUNKS = (b"zTXt", b"iTXt", b"iCCP")  # Of a PNG. They can grow a thousandfold.

Result = TypeVar("Result")


class _Turns:
    """One model's places in the two pools. Its other images wait here, and not before others'."""

    def __init__(self, small: int, large: int) -> None:
        self.small, self.large = asyncio.Semaphore(2 * small), asyncio.Semaphore(large + 1)
        self.small_backlog = 0  # Images.
        self.large_backlog = 0  # The bytes that they need, each weighted by its part of the pool.


class Decoder:
    def __init__(self, limits: Limits, metrics: TrafficMetrics, may_block: bool = False) -> None:
        Image.init()  # Or the first image would have to open the files of Pillow's plug-ins.
        self._limits = limits
        self._metrics = metrics
        self._may_block = may_block
        self._small = ThreadPool("decode", max(2, available_cores()))
        self._small_latency = LatencyEstimate()
        self._large = ThreadPool("decode-large", available_cores())
        # Large images differ a hundredfold, so they are timed by the bytes that they need.
        self._large_latency = LatencyEstimate(seconds=0.2, units=100_000_000)
        self._turns = defaultdict[str, _Turns](lambda: _Turns(self._small.count, self._large.count))
        self._memory = MemoryBudget(limits.max_decode_bytes)

    @property
    def seconds_per_image(self) -> float:
        """What a small image adds to the wait of those behind it."""
        return self._small_latency.seconds / self._small.count

    def seconds_for_next(self, key: str) -> float:
        """Until another small image of this model would be decoded, if any waits."""
        return self._turns[key].small_backlog * self.seconds_per_image

    @property
    def longest_job(self) -> float:
        return max(self._small.longest_job, self._large.longest_job)

    def share(self) -> asyncio.Semaphore:
        """One batch request's places in the large pool."""
        return asyncio.Semaphore(self._large.count)

    async def decode(
        self,
        data: bytes,
        rule: DecodeRule,
        share: asyncio.Semaphore | None = None,
        key: str = "",
        seconds_left: float = math.inf,
    ) -> Pixels:
        """A lone large image is refused if its pool is full. A batch's waits for its `share`."""
        if self._may_block and (pixels := self._decode_if_tiny(data, rule)) is not None:
            return pixels
        turns = self._turns[key]
        turns.small_backlog += 1
        try:
            async with turns.small:
                outcome = await self._small.run(partial(self._decode_if_small, data, rule))
        finally:
            turns.small_backlog -= 1
        if not isinstance(outcome, int):
            return outcome
        if share is not None:
            async with share:
                return await self._queue_large(data, rule, outcome, turns)
        wait = turns.large_backlog * self._large_latency.seconds
        check_wait(wait, min(self._limits.acceptable_wait, seconds_left / 2))
        return await self._queue_large(data, rule, outcome, turns)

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
        self._record(self._small_latency, started)
        return pixels

    def _decode_if_small(self, data: bytes, rule: DecodeRule) -> Pixels | int:
        """The pixels of a small image, or the memory that a large one needs."""
        started = time.perf_counter()
        with open_image(data, rule, self._limits.max_pixels) as opened:
            if opened.area <= SMALL_AREA:
                pixels = opened.decode()
                self._record(self._small_latency, started)
                return pixels
            if opened.memory > self._limits.max_decode_bytes:
                raise InputError(
                    "too_many_pixels",
                    f"Decoding this image would take {opened.memory:,} bytes, and the limit is "
                    f"{self._limits.max_decode_bytes:,}. Scale it down first.",
                )
            return opened.memory

    async def _queue_large(
        self, data: bytes, rule: DecodeRule, memory: int, turns: _Turns
    ) -> Pixels:
        # With at least a thread's part of the budget, a job that has its memory has a thread too.
        granted = max(memory, self._limits.max_decode_bytes // self._large.count)
        work = memory * granted // self._limits.max_decode_bytes
        turns.large_backlog += work
        try:
            async with turns.large:
                await self._memory.acquire(granted)
                job = self._large.run(partial(self._decode_large, data, rule, memory))
                # A thread cannot be stopped, so it keeps its memory even if the client has gone.
                job.add_done_callback(lambda _: self._memory.release(granted))
                return await asyncio.shield(job)
        finally:
            turns.large_backlog -= work

    def _decode_large(self, data: bytes, rule: DecodeRule, memory: int) -> Pixels:
        started = time.perf_counter()
        pixels = decode(data, rule, self._limits.max_pixels)
        self._record(self._large_latency, started, memory)
        return pixels

    def _record(self, latency: LatencyEstimate, started: float, units: int = 1) -> None:
        seconds = time.perf_counter() - started
        latency.record(seconds, units)
        self._metrics.stage_took("decode", seconds)


class ThreadPool:
    """For asyncio. It can tell when a job is stuck."""

    def __init__(self, name: str, count: int, set_up: Callable[[], None] | None = None) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, f"demur-{name}", set_up)
        self._busy_since: dict[int, float] = {}

    def run(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        """Cancelling the future drops a job that has not started. One that has runs on."""
        return asyncio.wrap_future(self._pool.submit(self._watched, job))

    @property
    def longest_job(self) -> float:
        """The seconds for which the oldest running job has run."""
        now = time.perf_counter()
        return now - min(self._busy_since.copy().values(), default=now)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _watched(self, job: Callable[[], Result]) -> Result:
        thread = threading.get_ident()
        self._busy_since[thread] = time.perf_counter()
        try:
            return job()
        finally:
            del self._busy_since[thread]


class MemoryBudget:
    """Bytes that are granted in the order asked for, so that a large image is never overtaken."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._first_in_line = asyncio.Lock()
        self._released = asyncio.Event()

    async def acquire(self, size: int) -> None:
        async with self._first_in_line:
            while size > self._free:
                self._released.clear()
                await self._released.wait()
            self._free -= size

    def release(self, size: int) -> None:
        self._free += size
        self._released.set()
