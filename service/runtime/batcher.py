"""Gathers concurrent images into batches."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np

from service.core.arrays import Pixels
from service.core.decisions import Prediction
from service.core.errors import UnavailableError
from service.core.predictor import Predictor
from service.runtime.observer import Observer
from service.runtime.pace import Pace
from service.runtime.threads import Threads

_BATCH_SECONDS = 0.25  # A longer batch gains no throughput, and cannot drop a client that leaves.


@dataclass(frozen=True)
class _Entry:
    predictor: Predictor
    pixels: Pixels
    reply: asyncio.Future[Prediction]
    queued_at: float


class Batcher:
    """A batch is whatever waits when the model comes free. No timer delays a lone image.

    Each image names its model, so that those decoded before a reload are still answered after it.
    """

    def __init__(self, observer: Observer) -> None:
        self.pace = Pace()  # As a waiting request sees it, with the event loop's delays.
        self._cost = Pace()  # Of the model alone.
        self._observer = observer
        self._queue: deque[_Entry] = deque()
        self._submitted = asyncio.Event()
        self._thread = Threads("inference", 1)
        self._stopped = False

    @property
    def longest_job(self) -> float:
        return self._thread.longest_job

    def expect(self, seconds_per_image: float) -> None:
        """Forget the timings of the model before."""
        self.pace, self._cost = Pace(seconds_per_image), Pace(seconds_per_image)

    def batch_size(self, predictor: Predictor) -> int:
        most = predictor.manifest.max_batch
        if most * self._cost.seconds <= _BATCH_SECONDS:
            return most
        return max(1, int(_BATCH_SECONDS / self._cost.seconds))

    async def submit(self, predictor: Predictor, pixels: Pixels) -> Prediction:
        if self._stopped:
            raise _stopped()
        reply = asyncio.get_running_loop().create_future()
        self._queue.append(_Entry(predictor, pixels, reply, time.perf_counter()))
        self._submitted.set()
        prediction: Prediction = await reply
        return prediction

    async def run(self) -> None:
        """Answer submissions until cancelled, or until the model fails whatever it is given."""
        batch: list[_Entry] = []
        try:
            while True:
                await self._submitted.wait()
                self._submitted.clear()
                while batch := self._collect():
                    await self._answer(batch)
        finally:
            self._stopped = True
            self._thread.close()
            for entry in (*batch, *self._queue):
                if not entry.reply.done():
                    entry.reply.set_exception(_stopped())

    def _collect(self) -> list[_Entry]:
        batch: list[_Entry] = []
        while self._queue and self._has_room(batch, self._queue[0].predictor):
            entry = self._queue.popleft()
            if not entry.reply.cancelled():
                self._observer.stage_took("queue", time.perf_counter() - entry.queued_at)
                batch.append(entry)
        return batch

    def _has_room(self, batch: list[_Entry], predictor: Predictor) -> bool:
        if not batch:
            return True
        return batch[0].predictor is predictor and len(batch) < self.batch_size(predictor)

    async def _answer(self, batch: list[_Entry]) -> None:
        try:
            predictions = await self._infer(batch)
        except Exception as error:
            await self._isolate(batch, error)
            return
        for entry, prediction in zip(batch, predictions, strict=True):
            if not entry.reply.cancelled():
                entry.reply.set_result(prediction)

    async def _infer(self, batch: list[_Entry]) -> list[Prediction]:
        started = time.perf_counter()
        pixels = np.stack([entry.pixels for entry in batch])
        predictions = await self._thread.run(partial(self._predict, batch[0].predictor, pixels))
        seconds = time.perf_counter() - started
        self.pace.record(seconds, len(batch))
        self._observer.stage_took("inference", seconds)
        self._observer.batch_ran(len(batch))
        return predictions

    def _predict(self, predictor: Predictor, pixels: Pixels) -> list[Prediction]:
        started = time.perf_counter()
        predictions = predictor.predict(pixels)
        self._cost.record(time.perf_counter() - started, len(pixels))
        return predictions

    async def _isolate(self, batch: list[_Entry], error: Exception) -> None:
        """Find the culprit, so that it fails alone."""
        if len(batch) > 1:
            for entry in batch:
                if not entry.reply.cancelled():
                    await self._answer([entry])
            return
        if not batch[0].reply.cancelled():
            batch[0].reply.set_exception(error)
        # A model that also fails its own probe is broken, as after a lost GPU. That ends `run`.
        await self._thread.run(partial(run_probe, batch[0].predictor))


def run_probe(predictor: Predictor) -> float:
    """The seconds that the model takes on one of its bundle's probe images."""
    started = time.perf_counter()
    predictor.predict(predictor.calibration.probes.pixels[:1])
    return time.perf_counter() - started


def _stopped() -> UnavailableError:
    return UnavailableError("fault", "The batcher has stopped. This worker will be replaced.")
