"""The one thread of a process that talks to the GPU.

onnxruntime keeps a CUDA graph for the thread that recorded it. And while it records one, no other
thread may allocate, free or wait on the GPU, as the old model would during a reload. So sessions
are opened, run and dropped here, one job at a time.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")


class DeviceThread:
    """Not an executor, whose `submit` takes a lock and so cannot be called by a finaliser."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="demur-device", daemon=True)
        self._starting = threading.Lock()

    def call(self, job: Callable[[], Result]) -> Result:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        outcome: Future[Result] = Future()
        self.post(lambda: _settle(outcome, job))
        return outcome.result()

    def post(self, job: Callable[[], None]) -> None:
        """Does not wait. `job` must not raise."""
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            self._jobs.get()()


def _settle(outcome: Future[Result], job: Callable[[], Result]) -> None:
    try:
        outcome.set_result(job())
    except Exception as error:
        # Its frames hold sessions, which would then be dropped by whoever catches it.
        error.__cause__ = error.__context__ = None
        outcome.set_exception(error.with_traceback(None))


DEVICE_THREAD = DeviceThread()
