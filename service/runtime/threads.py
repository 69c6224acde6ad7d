"""A thread pool that can tell when a job is stuck."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Threads:
    def __init__(self, name: str, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, f"demur-{name}")
        self._busy_since: dict[int, float] = {}

    def run(self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        """Cancelling the future drops a job that has not started. One that has runs on."""
        return asyncio.wrap_future(self._pool.submit(self._watched, job))

    @property
    def longest_job(self) -> float:
        """The seconds for which the oldest running job has run."""
        now = time.perf_counter()
        return now - min(self._busy_since.copy().values(), default=now)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _watched(self, job: Callable[[], Result]) -> Result:
        thread = threading.get_ident()
        self._busy_since[thread] = time.perf_counter()
        try:
            return job()
        finally:
            del self._busy_since[thread]
