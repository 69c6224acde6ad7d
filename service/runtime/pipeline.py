"""An image's way through the service: admission, decode, queue, inference."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import Context
from weakref import WeakValueDictionary

from demur.errors import UnavailableError
from demur.inference.answers import Answer
from demur.inference.explanation import Explanation
from demur.inference.predictor import Prediction, Predictor
from demur.service.monitoring.metrics import TrafficMetrics
from demur.service.runtime.admission import Admission, LatencyEstimate, Limits
from demur.service.runtime.batcher import Batcher
from demur.service.runtime.decoder import Decoder, ThreadPool
from demur.service.runtime.scheduling import Job
from demur.tensors import Pixels

HUNG_AFTER = 30.0  # Seconds, unless the deadline is longer.

logger = logging.getLogger(__name__)


class Pipeline:
    """All of a worker's models share it."""

    def __init__(self, limits: Limits, metrics: TrafficMetrics, may_block: bool = False) -> None:
        """With `may_block`, work that is quicker than a trip to a thread runs on the event loop."""
        self._limits = limits
        self._metrics = metrics
        self._may_block = may_block
        self.admission = Admission(limits, self._pace, lambda: self._batcher.longest_job)
        self.decoder = Decoder(limits, metrics, may_block)
        self._batcher = self._new_batcher()
        self._batching: asyncio.Task[None] | None = None
        self._predictors = WeakValueDictionary[str, Predictor]()
        self._explaining = ThreadPool("explain", 1)
        self._hung_after = max(HUNG_AFTER, limits.deadline)

    def expect(self, key: str, predictor: Predictor, seconds_per_image: float) -> None:
        self._predictors[key] = predictor
        self._batcher.expect(predictor, seconds_per_image, key)
        if len(self._predictors) == 1 or not self.admission.explanation_latency.seconds:
            self.admission.explanation_latency = LatencyEstimate(2 * seconds_per_image)

    def start(self) -> asyncio.Task[None]:
        """Once for each event loop: a test client brings a new loop with every request."""
        if self._batching is not None:
            loop = self._batching.get_loop()
            if loop is asyncio.get_running_loop():
                return self._batching
            if loop.is_running():
                raise UnavailableError("fault", "This app is serving on another event loop.")
            self._renew()
        # The task outlives the request that may start it, and must not keep that request's id.
        self._batching = asyncio.create_task(self._run_batcher(), context=Context())
        return self._batching

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        batching = self.start()
        try:
            yield
        finally:
            self.decoder.close()
            batching.cancel()
            await asyncio.wait([batching])
            self._renew()  # A host may run the lifespan again.

    @property
    def fault(self) -> str | None:
        """Why images cannot be answered, if they cannot."""
        if self._batching is None or self._batching.done():
            return "The batcher has stopped."
        if self._batcher.longest_job > self._hung_after:
            return "The model hangs."
        if self.decoder.longest_job > self._hung_after:
            return "An image decoder hangs."
        return None

    def check_health(self) -> None:
        if fault := self.fault:
            raise UnavailableError("fault", f"{fault} This worker will be replaced.")

    def images_per_turn(self, predictor: Predictor) -> int:
        """How many of a batch request's images may queue ahead of a single one."""
        cores = predictor.parallel_batches
        return max(2, self._batcher.batch_size(predictor, single_threaded=cores > 1) * cores)

    async def predict(
        self, job: Job, image: bytes | Pixels, share: asyncio.Semaphore | None = None
    ) -> tuple[Pixels, Prediction]:
        """Cancelling this withdraws the image from whichever queue it is in."""
        batcher, rule = self._batcher, job.predictor.manifest.decode
        entry = batcher.enter(job, self.decoder.seconds_for_next(job.key))
        try:
            if isinstance(image, bytes):
                image = await self.decoder.decode(image, rule, share, job.key, job.seconds_left)
            return image, await batcher.submit(entry, image)
        finally:
            batcher.leave(entry)

    async def explain(
        self, predictor: Predictor, pixels: Pixels, answer: Answer, image: bytes | None = None
    ) -> Explanation:
        """On a thread of its own, so that no other request waits for it."""

        def job() -> Explanation:
            started = time.perf_counter()
            explanation = predictor.explainer.explain(pixels, answer.ood, answer.defer, image)
            self.admission.explanation_latency.record(time.perf_counter() - started)
            return explanation

        return await self._explaining.run(job)

    def _renew(self) -> None:
        """The queues belong to the event loop that first waited on them."""
        self._batching = None
        self.decoder.close()
        self.decoder = Decoder(self._limits, self._metrics, self._may_block)
        earlier, self._batcher = self._batcher, self._new_batcher()
        for key, predictor in self._predictors.items():
            self._batcher.expect(predictor, earlier.pace(key), key)

    def _new_batcher(self) -> Batcher:
        limits = self._limits
        return Batcher(
            self._metrics, self._may_block, limits.batch_size, 2 * limits.acceptable_wait
        )

    def _pace(self, key: str) -> float:
        """The slower stage sets it."""
        return max(self.decoder.seconds_per_image, self._batcher.pace(key))

    async def _run_batcher(self) -> None:
        try:
            await self._batcher.run()
        except Exception:
            logger.exception("The batcher has stopped.")
