"""What the processes share: messages to and from the supervisor, and their connection counts.

A worker is given its bundles, and never reads a folder. So all workers serve the same models, and
one that is replaced after a failed reload gets the last good bundle, not the bad one on disk.
"""

import ctypes
import multiprocessing
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from demur.bundle.folder import Bundle
from demur.service.repository import Failures, Reloads, StoredBundle
from demur.service.settings import Settings

_SLACK = 1.1  # Times the mean, and then one more, that a worker may have.


class Command(Enum):
    STOP = auto()
    # The supervisor has no metrics of its own, so it has one worker count for it.
    COUNT_RELOAD = auto()
    COUNT_FAILED_RELOAD = auto()
    COUNT_RESTART = auto()


@dataclass(frozen=True)
class Load:
    """So many bundles follow, to be loaded and warmed. A worker's first are also served."""

    count: int
    reloads: Reloads
    all_or_none: bool = False


@dataclass(frozen=True)
class Switch:
    """To those of the bundles last loaded that all workers have. The others are discarded."""

    loaded: list[str]
    served: list[str]
    reloads: Reloads


class Event(Enum):
    ALIVE = auto()
    LEAVING = auto()  # It accepts no more connections, and ends when it has drained.


@dataclass(frozen=True)
class Loaded:
    failures: Failures


@dataclass(frozen=True)
class StartFailed:
    cause: str


ToWorker = Load | Switch | Command
ToSupervisor = Event | Loaded | StartFailed


def send_bundles(pipe: Connection, load: Load, bundles: Mapping[str, StoredBundle]) -> None:
    """One at a time, and each backbone only with the first bundle that has it."""
    pipe.send(load)
    sent = ""
    for key, stored in sorted(bundles.items(), key=lambda item: item[1].backbone_id):
        pipe.send((key, stored.without_backbone()))
        pipe.send_bytes(stored.backbone() if stored.backbone_id != sent else b"")
        sent = stored.backbone_id


def receive_bundles(pipe: Connection, load: Load) -> Iterator[tuple[str, Bundle]]:
    backbone = b""
    for _ in range(load.count):
        key, bundle = pipe.recv()
        backbone = pipe.recv_bytes() or backbone
        yield key, replace(bundle, split=bundle.split and replace(bundle.split, backbone=backbone))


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
