"""Gathers concurrent images into batches."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from service.core.arrays import Pixels
from service.core.decisions import Prediction
from service.runtime.observer import Observer


@dataclass(frozen=True)
class _Entry:
    pixels: Pixels
    reply: asyncio.Future[Prediction]
    queued_at: float


class Batcher:
    """A batch is whatever waits when the model comes free. No timer delays a lone image."""

    def __init__(
        self, predict: Callable[[Pixels], list[Prediction]], max_batch: int, observer: Observer
    ) -> None:
        self._predict = predict
        self._max_batch = max_batch
        self._observer = observer
        self._queue: asyncio.Queue[_Entry] = asyncio.Queue()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="demur-inference")

    async def submit(self, pixels: Pixels) -> Prediction:
        entry = _Entry(pixels, asyncio.get_running_loop().create_future(), time.perf_counter())
        self._queue.put_nowait(entry)
        return await entry.reply

    async def run(self) -> None:
        """Answer submissions until cancelled."""
        with self._thread:
            while True:
                await self._answer(await self._collect())

    async def _collect(self) -> list[_Entry]:
        batch: list[_Entry] = []
        while not batch or (len(batch) < self._max_batch and not self._queue.empty()):
            entry = await self._queue.get()
            if not entry.reply.cancelled():
                self._observer.stage_took("queue", time.perf_counter() - entry.queued_at)
                batch.append(entry)
        return batch

    async def _answer(self, batch: list[_Entry]) -> None:
        try:
            predictions = await self._infer(np.stack([entry.pixels for entry in batch]))
        except Exception as error:
            if len(batch) > 1:  # Find the culprit, so that it fails alone.
                for entry in batch:
                    await self._answer([entry])
            elif not batch[0].reply.cancelled():
                batch[0].reply.set_exception(error)
            return
        for entry, prediction in zip(batch, predictions, strict=True):
            if not entry.reply.cancelled():
                entry.reply.set_result(prediction)

    async def _infer(self, pixels: Pixels) -> list[Prediction]:
        started = time.perf_counter()
        loop = asyncio.get_running_loop()
        predictions = await loop.run_in_executor(self._thread, self._predict, pixels)
        self._observer.stage_took("inference", time.perf_counter() - started)
        self._observer.batch_ran(len(pixels))
        return predictions
