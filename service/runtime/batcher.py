"""Gathers concurrent images into batches, and gives each batch the cores that suit it."""

import asyncio
import os
import sys
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from demur.errors import DemurError, UnavailableError
from demur.inference.predictor import Prediction, Predictor
from demur.service.monitoring.metrics import TrafficMetrics
from demur.service.runtime.admission import LIGHT_SECONDS, LatencyEstimate
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.scheduling import Cost, Entry, Job, ModelQueue, Schedule, too_late
from demur.tensors import Pixels

# On a CPU, a long batch outgrows the caches, and cannot drop a client that leaves. But the first
# few images share the reading of the weights.
_BATCH_SECONDS = 0.08
_FEW, _SECONDS_FOR_A_FEW = 4, 0.3
# For so long after a deadline or another model's image, a batch is short unless it can wait.
_CONTESTED_FOR, _CONTESTED_BATCH_SECONDS = 5, 0.02
_YIELDING_NICENESS = 7
_SLOWER = 1.12  # Than usual, which a batch may well be. One that ends late was work for nothing.
_PROBE_INTERVAL = 1  # Seconds.
_MARGIN = 0.002  # Seconds between the end of a batch and its deadline, to send the answer.
_TURNS_TO_CANCEL = 6  # Of the event loop, from a closed connection to its cancelled image.


@dataclass(slots=True, eq=False)
class _Batch:
    predictor: Predictor
    queue: ModelQueue
    entries: list[Entry]
    single_threaded: bool  # On one core, beside other batches.
    expected_end: float
    can_wait: bool  # It has a core of its own and is not urgent, so another may overtake it.


class Batcher:
    """A batch is whatever one model has waiting when its turn comes. No timer delays a lone image.

    With `may_block`, a light model runs on the event loop itself.
    """

    def __init__(
        self,
        metrics: TrafficMetrics,
        may_block: bool = False,
        size: int | None = None,
        patience: float = 6,
    ) -> None:
        self._schedule = Schedule(patience)
        self._costs = WeakKeyDictionary[Predictor, Cost]()
        self._size = size
        self._last_ended = self._contested_until = 0.0
        self._last_key: str | None = None
        self._metrics = metrics
        self._may_block = may_block
        self._running: list[_Batch] = []
        self._changed = asyncio.Event()
        self._threads = ThreadPool("inference", 2 + (os.cpu_count() or 1))  # Two may overtake.
        self._yielding = ThreadPool("inference-yielding", os.cpu_count() or 1, _lower_priority)
        self._stopped = False

    @property
    def longest_job(self) -> float:
        return max(self._threads.longest_job, self._yielding.longest_job)

    def pace(self, key: str = "") -> float:
        """The seconds that one of a model's images adds to the wait of those behind it."""
        return self._schedule.queues[key].latency.seconds

    def expect(self, predictor: Predictor, seconds_per_image: float, key: str = "") -> None:
        """Forget the latency of the bundle before."""
        self._schedule.queues[key].latency = LatencyEstimate(seconds_per_image)
        self._costs[predictor] = Cost(seconds_per_image, predictor.parallel_batches)

    def batch_size(
        self, predictor: Predictor, single_threaded: bool = False, is_short: bool = False
    ) -> int:
        most, cost = predictor.manifest.max_batch, self._cost(predictor).each(single_threaded)
        if self._size:
            return min(self._size, most)
        if predictor.device == "cuda" or not cost:
            return most
        if is_short:
            return min(most, max(1, int(_CONTESTED_BATCH_SECONDS / cost)))
        few = min(_FEW, int(_SECONDS_FOR_A_FEW / cost))
        return min(most, max(1, few, int(_BATCH_SECONDS / cost)))

    def enter(self, job: Job, seconds_to_decode: float = 0) -> Entry:
        """Keeps a place for an image, unless it would be late. `leave` must follow."""
        entry = Entry(job, asyncio.get_running_loop().create_future())
        if job.has_deadline or self._last_key not in (None, job.key):
            self._contested_until = time.perf_counter() + _CONTESTED_FOR
        self._last_key = job.key
        if job.has_deadline:
            wait = self._seconds_until_free(job) + self._schedule.seconds_ahead(job)
            if self._is_late(
                job, max(wait, seconds_to_decode), is_busy := bool(wait or self._running)
            ):
                if not is_busy:
                    self._probe_again(job.predictor)
                raise too_late()
            self._schedule.queues[job.key].promised.add(entry)
        return entry

    def leave(self, entry: Entry) -> None:
        self._schedule.queues[entry.job.key].promised.discard(entry)

    async def submit(self, entry: Entry, pixels: Pixels) -> Prediction:
        if self._stopped:
            raise _stopped()
        entry.pixels, entry.queued_at = pixels, time.perf_counter()
        self._schedule.add(entry)
        self._changed.set()
        return await entry.reply

    async def run(self) -> None:
        """Answer submissions until cancelled, or until a model fails whatever it is given."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    await self._changed.wait()
                    await self._let_disconnects_cancel()
                    self._changed.clear()
                    while batch := self._next_batch():
                        self._running.append(batch)
                        tasks.create_task(self._run_batch(batch))
        finally:
            self._stopped = True
            self._threads.close()
            self._yielding.close()
            waiting = (queue.entries() for queue in self._schedule.queues.values())
            for entry in chain(*waiting, *(batch.entries for batch in self._running)):
                if not entry.reply.done():
                    entry.reply.set_exception(_stopped())

    async def _let_disconnects_cancel(self) -> None:
        """Or a backlog would run on the loop before the loop saw that its clients have gone."""
        if (turn := self._schedule.next()) and self._runs_on_the_loop(turn[1].job.predictor):
            for _ in range(_TURNS_TO_CANCEL):
                await asyncio.sleep(0)

    def _seconds_until_free(self, job: Job) -> float:
        ends = [batch.expected_end for batch in self._running if not batch.can_wait]
        on_one_core_each = all(batch.single_threaded for batch in self._running)
        if on_one_core_each and len(ends) < job.predictor.parallel_batches:
            return 0
        return max(0, min(ends, default=0) - time.perf_counter())

    def _is_late(self, job: Job, wait: float, is_busy: bool) -> bool:
        """An idle model tries whatever it has ever managed."""
        cost = self._cost(job.predictor)
        seconds = _SLOWER * cost.on_all_cores.seconds if is_busy else cost.quickest
        if any(batch.single_threaded and not batch.can_wait for batch in self._running):
            seconds = _SLOWER * cost.on_one_core.seconds
        return wait + seconds + _MARGIN > job.seconds_left

    def _probe_again(self, predictor: Predictor) -> None:
        """Or a bundle that was timed on a busy machine would refuse its deadlines for ever."""
        cost, now = self._cost(predictor), time.perf_counter()

        def probe() -> None:
            with suppress(DemurError):  # The next image shows that.
                cost.record(run_probe(predictor), 1, single_threaded=False)

        if now > cost.probed_at + max(_PROBE_INTERVAL, 10 * cost.quickest):
            cost.probed_at = now
            self._threads.run(probe)

    def _next_batch(self) -> _Batch | None:
        while turn := self._schedule.next():
            queue, first = turn
            job, others_wait = first.job, self._schedule.images() > 1
            if not (job.has_deadline and self._is_late(job, 0, others_wait)):
                cores = self._cores_for(queue, job)
                return self._take(queue, job, cores == "one") if cores else None
            queue.pop().reply.set_exception(too_late())
        return None

    def _cores_for(self, queue: ModelQueue, job: Job) -> Literal["one", "all"] | None:
        """A few images get all cores, to be answered soon. A crowd is faster on one core each.

        None while the batch has to wait for those that run.
        """
        predictor, running = job.predictor, self._running
        on_one_core, is_sparing = self._cost(predictor).each(True), self._schedule.is_sparing(queue)
        urgent = sum(not batch.can_wait for batch in running)
        on_one_core_each = all(batch.single_threaded for batch in running)
        fits_one_core = job.seconds_left > _SLOWER * on_one_core + _MARGIN
        # A model that asks for little, or an image that is short of time, waits for no crowd.
        if running and (is_sparing or job.seconds_left < 2 * on_one_core):
            # Two threads that share two cores with a crowd can take twice as long as one.
            has_two_cores = predictor.parallel_batches == 2
            if not urgent and (job.has_deadline or not has_two_cores):
                return "all"
            if has_two_cores and urgent < 2 and on_one_core_each and fits_one_core:
                return "one"
        free = predictor.parallel_batches - len(running)
        is_crowd = predictor.parallel_batches > 1 and 0 < free <= self._schedule.images()
        if is_crowd and fits_one_core and on_one_core_each and not is_sparing:
            return "one"
        return "all" if not running or self._keeps_gpu_busy(predictor, queue) else None

    def _take(self, queue: ModelQueue, job: Job, single_threaded: bool) -> _Batch:
        """This core's share of the queue, as far as its first deadline allows."""
        predictor, now = job.predictor, time.perf_counter()
        can_wait = single_threaded and not (job.has_deadline or self._schedule.is_sparing(queue))
        each = self._cost(predictor).each(single_threaded)
        sharing = max(1, predictor.parallel_batches - len(self._running)) if single_threaded else 1
        is_short = not can_wait and now < self._contested_until
        most = min(self.batch_size(predictor, single_threaded, is_short), len(queue) // sharing)
        if job.has_deadline and each:
            most = min(most, int((job.seconds_left - _MARGIN) / each))
        entries = self._collect(queue, predictor, max(1, most))
        self._schedule.charge(queue, len(entries))
        return _Batch(
            predictor, queue, entries, single_threaded, now + len(entries) * each, can_wait
        )

    def _keeps_gpu_busy(self, predictor: Predictor, queue: ModelQueue) -> bool:
        """A full batch stands ready, to run while the one before is turned into answers."""
        is_full = len(queue) >= self.batch_size(predictor)
        return predictor.device == "cuda" and is_full and len(self._running) == 1

    def _collect(self, queue: ModelQueue, predictor: Predictor, most: int) -> list[Entry]:
        entries: list[Entry] = []
        while len(entries) < most and (first := queue.first()) and first.job.predictor is predictor:
            self._metrics.stage_took("queue", time.perf_counter() - first.queued_at)
            entries.append(queue.pop())
        return entries

    async def _run_batch(self, batch: _Batch) -> None:
        await self._answer(batch)
        self._running.remove(batch)
        self._changed.set()

    async def _answer(self, batch: _Batch) -> None:
        try:
            predictions = await self._infer(batch)
        except Exception as error:
            await self._isolate(batch, error)
            return
        for entry, prediction in zip(batch.entries, predictions, strict=True):
            if not entry.reply.cancelled():
                entry.reply.set_result(prediction)

    async def _infer(self, batch: _Batch) -> list[Prediction]:
        started = time.perf_counter()
        if self._runs_on_the_loop(batch.predictor):
            predictions = self._predict(batch)
        else:
            yields = batch.can_wait and started < self._contested_until
            threads = self._yielding if yields else self._threads
            predictions = await threads.run(partial(self._predict, batch))
        # From one end to the next: that counts overlapping batches once, and the loop's other work.
        since = max(self._last_ended, batch.entries[0].queued_at)
        ended = self._last_ended = time.perf_counter()
        seconds = ended - since
        if batch.single_threaded:  # Or the first to end in a burst would bear all the cores' time.
            seconds = (ended - started) / batch.predictor.parallel_batches
        batch.queue.latency.record(seconds, len(predictions))
        self._metrics.stage_took("inference", ended - started)
        self._metrics.batch_ran(len(predictions))
        return predictions

    def _runs_on_the_loop(self, predictor: Predictor) -> bool:
        on_one_core = predictor.device == "cpu" and predictor.parallel_batches == 1
        return (
            self._may_block and on_one_core and self._cost(predictor).each(False) <= LIGHT_SECONDS
        )

    def _cost(self, predictor: Predictor) -> Cost:
        return self._costs.get(predictor) or self._costs.setdefault(predictor, Cost())

    def _predict(self, batch: _Batch) -> list[Prediction]:
        started = time.perf_counter()
        predict = (
            batch.predictor.predict_single_threaded
            if batch.single_threaded
            else batch.predictor.predict
        )
        predictions = predict(np.array([entry.pixels for entry in batch.entries]))
        seconds = time.perf_counter() - started
        self._cost(batch.predictor).record(seconds, len(predictions), batch.single_threaded)
        return predictions

    async def _isolate(self, batch: _Batch, error: Exception) -> None:
        """Find the culprit, so that it fails alone."""
        if len(batch.entries) > 1:
            for entry in batch.entries:
                if not entry.reply.cancelled():
                    await self._answer(replace(batch, entries=[entry]))
            return
        if not batch.entries[0].reply.cancelled():
            batch.entries[0].reply.set_exception(error)
        # A model that also fails its own probe is broken, as after a lost GPU. That ends `run`.
        await self._threads.run(partial(run_probe, batch.predictor))


def run_probe(predictor: Predictor, tries: int = 1) -> float:
    """The seconds that the model takes on one of its bundle's probe images."""
    run = partial(predictor.predict, predictor.probes.pixels[:1])
    return min(timeit.repeat(run, repeat=tries, number=1))


def _lower_priority() -> None:
    """So that a batch which overtakes gets the cores. Only on Linux has a thread its own."""
    if sys.platform == "linux":
        os.nice(_YIELDING_NICENESS)


def _stopped() -> UnavailableError:
    return UnavailableError("fault", "The batcher has stopped. This worker will be replaced.")
