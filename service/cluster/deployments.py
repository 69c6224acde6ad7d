"""The two deployments: the app's replicas, and one ledger for their metrics."""

import math
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from service.cluster.ledger import Ledger, Reporter
from service.core.quotas import available_cores
from service.runtime.logs import configure_logging
from service.runtime.memory import return_large_blocks_to_the_system
from service.server.standalone import standalone_app
from service.settings import Settings

# Ray's default of 5 would cap a batch at 5, and keep the queue where admission cannot see it.
_ONGOING_REQUESTS = 256


class Replica:
    def __init__(self, settings: Settings, ledger: DeploymentHandle[Any]) -> None:
        configure_logging(settings.log_level)
        return_large_blocks_to_the_system()
        self._app = standalone_app(settings.model_copy(update={"workers": _replicas_that_fit()}))
        self._reporter = Reporter(self._app.state.metrics, ledger.add.remote, ledger.total.remote)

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
    ledger = serve.deployment(
        Ledger, name="Ledger", ray_actor_options={"num_cpus": 0}, logging_config=quiet
    )
    replicas = serve.deployment(
        serve.ingress()(Replica),
        name="Demur",
        max_ongoing_requests=_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=settings.longest_request + 5,
        logging_config=quiet,
    )
    application: serve.Application = replicas.bind(settings, ledger.bind(settings.max_sources))
    return application


def _replicas_that_fit() -> int:
    """On this machine. So the model takes the cores that Ray gave the replica, and not all."""
    cores = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    return max(1, available_cores() // math.ceil(cores))
