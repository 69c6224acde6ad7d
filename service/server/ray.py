"""The app on Ray Serve, which takes the supervisor's place: replicas, and their summed metrics."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import ray
from fastapi import FastAPI, HTTPException
from ray import serve
from ray.serve.handle import DeploymentHandle

from demur.inference.devices import available_cores, return_large_blocks_to_the_system
from demur.service.api.app import standalone_app
from demur.service.monitoring.exposition import MetricsSnapshot
from demur.service.monitoring.metrics import Metrics, SourceNames
from demur.service.runtime.logs import configure_logging
from demur.service.settings import Settings

# Ray's default of 5 would cap a batch at 5, and keep the queue where admission cannot see it.
_ONGOING_REQUESTS = 256

REPORT_EVERY = 1.0  # Seconds. A replica that is killed takes at most this much with it.
TIMEOUT = 5.0

logger = logging.getLogger(__name__)


class Replica:
    def __init__(self, settings: Settings, aggregator: DeploymentHandle[Any]) -> None:
        configure_logging(settings.log_level)
        return_large_blocks_to_the_system()
        self._app = standalone_app(settings.model_copy(update={"workers": _replicas_that_fit()}))
        self._reporter = MetricsReporter(
            self._app.state.metrics, aggregator.add.remote, aggregator.total.remote
        )

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        self._app.state.pipeline.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_reporter"):  # Ray also calls this after a start that failed.
            await self._reporter.close()


def bind(settings: Settings) -> serve.Application:
    quiet = {"enable_access_log": False}  # The app logs each request itself.
    # Users' configurations address the two deployments by these names.
    aggregator = serve.deployment(
        MetricsAggregator, name="Ledger", ray_actor_options={"num_cpus": 0}, logging_config=quiet
    )
    replicas = serve.deployment(
        serve.ingress()(Replica),
        name="Demur",
        max_ongoing_requests=_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=settings.longest_request + 5,
        logging_config=quiet,
    )
    application: serve.Application = replicas.bind(settings, aggregator.bind(settings.max_sources))
    return application


def _replicas_that_fit() -> int:
    """On this machine. So the model takes the cores that Ray gave the replica, and not all."""
    cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    return max(1, available_cores() // math.ceil(cores))


class MetricsAggregator:
    """Takes increments, so a replica's counts outlive it. Its own restart is a plain reset."""

    def __init__(self, max_sources: int) -> None:
        self._total = MetricsSnapshot()
        self._sources = SourceNames(max_sources, None)

    async def add(self, increment: MetricsSnapshot) -> None:
        self._total.add(increment, self._sources.label)

    async def total(self) -> MetricsSnapshot:
        return MetricsSnapshot(dict(self._total.counts), self._total.recent)


class MetricsReporter:
    """A replica's side. No answer waits for it, so a lost aggregator costs only metrics."""

    def __init__(
        self,
        metrics: Metrics,
        add: Callable[[MetricsSnapshot], Awaitable[None]],
        total: Callable[[], Awaitable[MetricsSnapshot]],
    ) -> None:
        self._metrics, self._add, self._total = metrics, add, total
        self._reported = MetricsSnapshot()
        self._reporting = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._regular = asyncio.create_task(self._report_regularly())
        metrics.pooled = self._scrape

    async def close(self) -> None:
        with suppress(Exception):  # The aggregator may have been stopped first.
            await asyncio.wait_for(self._report(), TIMEOUT)
        self._regular.cancel()

    async def _report(self) -> None:
        """Never given up half way, or the aggregator could get one increment twice."""
        async with self._reporting:
            snapshot = self._metrics.snapshot()
            if snapshot.counts != self._reported.counts:
                await self._add(snapshot.since(self._reported))
                self._reported = snapshot

    async def _report_regularly(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            try:
                await self._report()
            except Exception as error:
                logger.warning("The metrics wait for the aggregator: %s.", type(error).__name__)

    def _scrape(self) -> MetricsSnapshot:
        """Runs in a thread. This replica's own figures would read as a fall of every counter."""

        async def exchange() -> MetricsSnapshot:
            await self._report()
            return await self._total()

        try:
            return asyncio.run_coroutine_threadsafe(exchange(), self._loop).result(TIMEOUT)
        except Exception as error:
            raise HTTPException(503, "The aggregator of the metrics does not answer.") from error
