"""Whose images run next: models take fair turns, and among them the earliest deadline goes first.

The turns are those of start-time fair queueing (Goyal, Vin and Cheng, 1996), in seconds of work.
"""

import asyncio
import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from demur.errors import UnavailableError
from demur.inference.predictor import Prediction, Predictor
from demur.service.runtime.admission import LatencyEstimate
from demur.tensors import Pixels

LEAD = 0.1  # The seconds of work by which one model's deadlines may get it ahead of another.
_FLOOD = 10  # So many times as long a queue.


@dataclass(frozen=True, slots=True)
class Job:
    """Who is to answer a request's images, and by when."""

    predictor: Predictor  # So that one which began before a reload is still answered after it.
    key: str = ""  # The model's.
    due: float = math.inf  # On the clock of `time.perf_counter`.

    @property
    def has_deadline(self) -> bool:
        return self.due < math.inf

    @property
    def seconds_left(self) -> float:
        return self.due - time.perf_counter()


@dataclass(slots=True, eq=False)
class Entry:
    """One image, from before it is decoded."""

    job: Job
    reply: asyncio.Future[Prediction]
    pixels: Pixels = field(init=False)
    queued_at: float = field(init=False)


@dataclass(eq=False)
class ModelQueue:
    latency: LatencyEstimate = field(default_factory=LatencyEstimate)  # With the loop's delays.
    promised: set[Entry] = field(default_factory=set)  # With a deadline, and not yet running.
    served: float = 0  # Seconds.
    _heap: list[tuple[float, int, Entry]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self._heap)

    def first(self) -> Entry | None:
        while self._heap and self._heap[0][2].reply.done():  # Its client has gone.
            heapq.heappop(self._heap)
        return self._heap[0][2] if self._heap else None

    def push(self, turn: float, number: int, entry: Entry) -> None:
        heapq.heappush(self._heap, (turn, number, entry))

    def pop(self) -> Entry:
        *_, entry = heapq.heappop(self._heap)
        self.promised.discard(entry)
        return entry

    def entries(self) -> Iterator[Entry]:
        return (entry for *_, entry in self._heap)


class Cost:
    """The seconds that a bundle takes for an image, with nothing else to wait for."""

    def __init__(self, seconds: float = 0, cores: int = 1) -> None:
        """From a first measurement on all cores."""
        self.on_all_cores, self.on_one_core = (
            LatencyEstimate(seconds),
            LatencyEstimate(seconds * cores),
        )
        self.quickest = seconds or math.inf  # Of any batch on all cores.
        self.probed_at = -math.inf

    def each(self, single_threaded: bool) -> float:
        return (self.on_one_core if single_threaded else self.on_all_cores).seconds

    def record(self, seconds: float, images: int, single_threaded: bool) -> None:
        (self.on_one_core if single_threaded else self.on_all_cores).record(seconds, images)
        if not single_threaded:
            self.quickest = min(self.quickest, seconds)


class Schedule:
    """An image with no deadline takes its turn as if it had one after `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self.queues = defaultdict[str, ModelQueue](ModelQueue)
        self._patience = patience
        self._numbers = count()
        self._clock = 0.0  # The work that the model in turn has had.

    def add(self, entry: Entry) -> None:
        queue = self.queues[entry.job.key]
        if not queue:  # A model that was idle goes first, but cannot save up its turns.
            queue.served = max(queue.served, self._clock - LEAD)
        queue.push(min(entry.job.due, entry.queued_at + self._patience), next(self._numbers), entry)

    def next(self) -> tuple[ModelQueue, Entry] | None:
        waiting = [(queue, first) for queue in self.queues.values() if (first := queue.first())]
        if len(waiting) <= 1:
            return waiting[0] if waiting else None
        least = min(queue.served for queue, _ in waiting)
        in_turn = [each for each in waiting if each[0].served < least + LEAD]
        return min(in_turn, key=lambda each: (each[1].job.due, each[0].served))

    def is_sparing(self, queue: ModelQueue) -> bool:
        """It has few images waiting, where another model has a flood."""
        return _FLOOD * len(queue) < max(map(len, self.queues.values()))

    def charge(self, queue: ModelQueue, images: int) -> None:
        self._clock = max(self._clock, queue.served)
        queue.served += images * queue.latency.seconds

    def seconds_ahead(self, job: Job) -> float:
        """The work that was promised, and that would run before this job's next image."""
        own = self.queues[job.key]
        earlier = {
            queue: queue.latency.seconds * sum(each.job.due <= job.due for each in queue.promised)
            for queue in self.queues.values()
            if queue.promised
        }
        # Each other model may run until it has had as much as this one, and then its lead.
        turn = max(own.served, self._clock - LEAD) + earlier.get(own, 0)
        return sum(min(work, max(0, turn + LEAD - queue.served)) for queue, work in earlier.items())

    def images(self) -> int:
        return sum(map(len, self.queues.values()))


def too_late() -> UnavailableError:
    return UnavailableError("deadline", "No answer can be ready within `deadline_ms`.")
