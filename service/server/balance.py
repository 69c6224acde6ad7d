"""Spreads kept-alive connections over the workers.

The kernel gives a burst of new connections to whichever worker wakes first, and there they would
stay. So a worker with too many asks some of its clients to connect again.
"""

import ctypes
import multiprocessing
from dataclasses import dataclass
from typing import Self

_SLACK = 1.1  # Times the mean, and then one more, that a worker may have.


@dataclass(frozen=True)
class Seat:
    """A worker's place at a table of connection counts, which all workers share."""

    counts: "ctypes.Array[ctypes.c_int]"
    position: int

    @classmethod
    def for_each_of(cls, workers: int) -> list[Self]:
        counts = multiprocessing.get_context("spawn").RawArray(ctypes.c_int, workers)
        return [cls(counts, position) for position in range(workers)]

    def surplus(self, connections: int) -> int:
        """Publishes this worker's count, and says how many of them should move."""
        self.counts[self.position] = connections
        allowed = _SLACK * sum(self.counts) / len(self.counts) + 1
        return max(0, int(connections - allowed))
