"""The signals that the supervisor obeys, and that its workers must not see."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from types import FrameType


@dataclass
class Signals:
    """What has been asked for, and not yet done."""

    reload: bool = False
    stop: bool = False
    hurry: bool = False

    def receive(self, number: int, _: FrameType | None) -> None:
        if number in (signal.SIGTERM, signal.SIGINT):
            self.hurry = self.stop and number == signal.SIGINT
            self.stop = True
        else:
            self.reload = True


@contextmanager
def taking_signals() -> Iterator[Signals]:
    signals = Signals()
    numbers = [signal.SIGTERM, signal.SIGINT]
    if sys.platform != "win32":
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, signals.receive) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def terminal_signals_blocked() -> Iterator[None]:
    """Processes started inside never see SIGHUP or SIGINT, which are for the supervisor alone."""
    if sys.platform == "win32":
        yield
        return
    signals = [signal.SIGHUP, signal.SIGINT]
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    resource_tracker.ensure_running()  # multiprocessing's helper, whose start unblocks SIGINT.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
