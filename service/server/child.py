"""A worker process, as the supervisor sees it."""

import multiprocessing
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection

from service.core.bundle import Bundle
from service.server.balance import Seat
from service.server.messages import LoadFailed, Sign, ToWorker
from service.settings import Settings

# The seconds without a sign of life after which a worker counts as frozen.
SILENCE_LIMIT = 60
LOADING_LIMIT = 600


class Child:
    def __init__(
        self, settings: Settings, listener: socket.socket, seat: Seat, bundle: Bundle
    ) -> None:
        self.loading = self.serving = self.leaving = False
        self.failure: str | None = None  # Of the last load.
        self._silence = 0.0
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_work, args=(settings, listener, seat, far_end))
        with far_end, _deaf_to_the_terminal():
            self.process.start()
        self._sender = ThreadPoolExecutor(1)  # A frozen worker must not block the supervisor.
        self.load(bundle)

    def tell(self, message: ToWorker) -> None:
        self._sender.submit(self.pipe.send, message)

    def load(self, bundle: Bundle) -> None:
        self.loading, self.failure = True, None
        self.tell(bundle)

    def listen(self, elapsed: float) -> None:
        """Take in what the worker has said in the last `elapsed` seconds."""
        self._silence += elapsed
        with suppress(EOFError, OSError):  # It has ended, and `process` will say so.
            while self.pipe.poll():
                match self.pipe.recv():
                    case Sign.LOADED:
                        self.loading, self.serving = False, True
                    case Sign.LEAVING:
                        self.leaving = True
                    case LoadFailed(cause):
                        self.loading, self.failure = False, cause
                if not self.loading:
                    self._silence = 0

    @property
    def frozen(self) -> bool:
        return self._silence > (LOADING_LIMIT if self.loading else SILENCE_LIMIT)

    def bury(self) -> None:
        """Kill the process if it still runs, and free what it held."""
        self.process.kill()
        self.process.join()
        self._sender.shutdown(cancel_futures=True)
        self.pipe.close()


def _work(settings: Settings, listener: socket.socket, seat: Seat, pipe: Connection) -> None:
    from service.server.worker import work  # The supervisor does without FastAPI and scipy.

    work(settings, listener, seat, pipe)


@contextmanager
def _deaf_to_the_terminal() -> Iterator[None]:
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
