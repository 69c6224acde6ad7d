"""`demur serve`: runs the app under uvicorn, in one process or several."""

import logging
import socket
import sys
from collections.abc import Sequence
from functools import partial

import uvicorn
from fastapi import FastAPI
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from service.api.app import create_app
from service.core.bundle import read_bundle
from service.core.devices import available_cores
from service.core.errors import DemurError
from service.core.flags import run_command
from service.core.predictor import Predictor
from service.core.promises import shortfall
from service.monitoring.exposition import shared_between_workers
from service.settings import Settings

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur serve", Settings, serve, argv)


def serve(settings: Settings) -> None:
    config = uvicorn.Config(
        partial(_start_worker, settings),
        factory=True,
        workers=settings.workers,
        log_config=None,
        access_log=False,
    )
    _configure_logging(settings)
    with _listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        logger.info("Listening on http://%s:%d", host, listener.getsockname()[1])
        if settings.workers == 1:
            uvicorn.Server(config).run([listener])
            return
        with shared_between_workers():
            supervisor = Multiprocess(config, [listener])
            supervisor.run()
        if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
            sys.exit(STARTUP_FAILURE)


def _start_worker(settings: Settings) -> FastAPI:
    _configure_logging(settings)
    threads = max(1, available_cores() // settings.workers)
    try:
        predictor = Predictor(read_bundle(settings.model), settings, settings.device, threads)
    except DemurError as error:
        logger.error("Cannot start. %s", error)
        sys.exit(STARTUP_FAILURE)
    logger.info("Serving %r on %s", predictor.id, predictor.device)
    for name, promise in predictor.promises:
        if not promise.certified:
            reason = shortfall(promise, len(predictor.calibration.rows))
            logger.warning("%s %g is not certified: %s.", name, promise.rate, reason)
    return create_app(predictor, settings)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise DemurError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


def _configure_logging(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("service").setLevel(settings.log_level.upper())
