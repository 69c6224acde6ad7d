"""What the supervisor and a worker say to each other.

A worker is given its bundle, and never reads the folder. So all workers serve the same model, and
one that is replaced after a failed reload gets the last good bundle, not the bad one on disk.
"""

from dataclasses import dataclass
from enum import Enum, auto

from service.core.bundle import Bundle


class Order(Enum):
    SWITCH = auto()  # To the bundle last loaded.
    DISCARD = auto()  # The bundle last loaded.
    STOP = auto()
    # The supervisor has no metrics of its own, so it has one worker count for it.
    COUNT_RELOAD = auto()
    COUNT_FAILED_RELOAD = auto()
    COUNT_RESTART = auto()


class Sign(Enum):
    ALIVE = auto()
    LOADED = auto()
    LEAVING = auto()  # It accepts no more connections, and ends when it has drained.


@dataclass(frozen=True)
class LoadFailed:
    cause: str


ToWorker = Bundle | Order  # A bundle is to be loaded and warmed. The first is also served.
ToSupervisor = Sign | LoadFailed
