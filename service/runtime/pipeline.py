"""An image's way through the service: decode, queue, inference."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from service.core.arrays import Pixels
from service.core.decisions import Prediction
from service.core.devices import available_cores
from service.core.images import decode
from service.core.predictor import Predictor
from service.runtime.batcher import Batcher
from service.runtime.observer import Observer


class Pipeline:
    def __init__(self, predictor: Predictor, observer: Observer, max_pixels: int) -> None:
        self.predictor = predictor
        self._observer = observer
        self._max_pixels = max_pixels
        self._batcher = Batcher(predictor.predict, predictor.manifest.max_batch, observer)
        self._batching: asyncio.Task[None] | None = None
        # At least two, so that one large photo does not hold up the small images behind it.
        self._decoders = ThreadPoolExecutor(max(2, available_cores()), "demur-decode")

    @property
    def alive(self) -> bool:
        return self._batching is not None and not self._batching.done()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._batching = asyncio.create_task(self._batcher.run())
        try:
            yield
        finally:
            self._decoders.shutdown(cancel_futures=True)
            self._batching.cancel()
            with suppress(asyncio.CancelledError):
                await self._batching

    async def predict(self, image: bytes) -> Prediction:
        loop = asyncio.get_running_loop()
        pixels = await loop.run_in_executor(self._decoders, self._decode, image)
        return await self._batcher.submit(pixels)

    def _decode(self, image: bytes) -> Pixels:
        started = time.perf_counter()
        pixels = decode(image, self.predictor.manifest.decode, self._max_pixels)
        self._observer.stage_took("decode", time.perf_counter() - started)
        return pixels
