"""What the processes share: messages to and from the supervisor, and their connection counts.

A worker is given its bundle, and never reads the folder. So all workers serve the same model, and
one that is replaced after a failed reload gets the last good bundle, not the bad one on disk.
"""

import ctypes
import multiprocessing
import socket
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Self

from demur.bundle.folder import Bundle
from demur.service.settings import Settings

_SLACK = 1.1  # Times the mean, and then one more, that a worker may have.


class Command(Enum):
    SWITCH = auto()  # To the bundle last loaded.
    DISCARD = auto()  # The bundle last loaded.
    STOP = auto()
    # The supervisor has no metrics of its own, so it has one worker count for it.
    COUNT_RELOAD = auto()
    COUNT_FAILED_RELOAD = auto()
    COUNT_RESTART = auto()


class Event(Enum):
    ALIVE = auto()
    LOADED = auto()
    LEAVING = auto()  # It accepts no more connections, and ends when it has drained.


@dataclass(frozen=True)
class LoadFailed:
    cause: str


ToWorker = Bundle | Command  # A bundle is to be loaded and warmed. The first is also served.
ToSupervisor = Event | LoadFailed


@dataclass(frozen=True)
class ConnectionBalancer:
    """One worker's entry among the connection counts that all workers share.

    The kernel gives a burst of new connections to whichever worker wakes first, and there they
    would stay. So a worker with too many asks some of its clients to connect again.
    """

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


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker is started with, and so is any that replaces it."""

    settings: Settings
    listener: socket.socket
    balancer: ConnectionBalancer
    metrics_folder: Path
