"""Adds up the replicas' metrics, since a scrape reaches only the one that Ray picks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import HTTPException

from service.monitoring.metrics import Metrics
from service.monitoring.sources import SourceNames
from service.monitoring.tally import Tally

REPORT_EVERY = 1.0  # Seconds. A replica that is killed takes at most this much with it.
PATIENCE = 5.0

logger = logging.getLogger(__name__)


class Ledger:
    """Takes increments, so a replica's counts outlive it. Its own restart is a plain reset."""

    def __init__(self, max_sources: int) -> None:
        self._total = Tally()
        self._sources = SourceNames(max_sources, None)

    async def add(self, increment: Tally) -> None:
        self._total.add(increment, self._sources.label)

    async def total(self) -> Tally:
        return Tally(dict(self._total.counts), self._total.recent)


class Reporter:
    """A replica's side. No answer waits for it, so a lost ledger costs only metrics."""

    def __init__(
        self,
        metrics: Metrics,
        add: Callable[[Tally], Awaitable[None]],
        total: Callable[[], Awaitable[Tally]],
    ) -> None:
        self._metrics, self._add, self._total = metrics, add, total
        self._reported = Tally()
        self._reporting = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._regular = asyncio.create_task(self._report_regularly())
        metrics.pooled = self._scrape

    async def close(self) -> None:
        with suppress(Exception):  # The ledger may have been stopped first.
            await asyncio.wait_for(self._report(), PATIENCE)
        self._regular.cancel()

    async def _report(self) -> None:
        """Never given up half way, or the ledger could get one increment twice."""
        async with self._reporting:
            tally = self._metrics.tally()
            if tally.counts != self._reported.counts:
                await self._add(tally.since(self._reported))
                self._reported = tally

    async def _report_regularly(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            try:
                await self._report()
            except Exception as error:
                logger.warning("The metrics wait for the ledger: %s.", type(error).__name__)

    def _scrape(self) -> Tally:
        """Runs in a thread. This replica's own figures would read as a fall of every counter."""

        async def exchange() -> Tally:
            await self._report()
            return await self._total()

        try:
            return asyncio.run_coroutine_threadsafe(exchange(), self._loop).result(PATIENCE)
        except Exception as error:
            raise HTTPException(503, "The ledger of the metrics does not answer.") from error
