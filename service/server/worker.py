"""One worker process: serves HTTP, and does what the supervisor says."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

from demur.errors import DemurError
from demur.inference.devices import return_large_blocks_to_the_system
from demur.inference.predictor import Predictor
from demur.service.api.app import create_app
from demur.service.api.models import Models, Staged, load_each
from demur.service.monitoring.metrics import Metrics
from demur.service.monitoring.sharing import SharedFiles
from demur.service.repository import Failures, bare, refuse_if_none_serves
from demur.service.runtime.logs import configure_logging
from demur.service.runtime.pipeline import Pipeline
from demur.service.server.ipc import (
    Command,
    Event,
    Load,
    Loaded,
    StartFailed,
    Switch,
    ToSupervisor,
    ToWorker,
    WorkerSetup,
    receive_bundles,
)
from demur.service.server.protocol import HttpServer

FAULT_GRACE = 5  # The seconds for which a faulty worker shows red probes before it makes way.

logger = logging.getLogger(__name__)


def work(setup: WorkerSetup, pipe: Connection) -> None:
    # uvicorn handles it while it serves, and raises it again when it has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging(setup.settings.log_level)
    return_large_blocks_to_the_system()
    try:
        worker = _first_load(setup, pipe)
    except DemurError as error:
        pipe.send(StartFailed(str(error)))
        return
    gc.freeze()  # Or every full collection would walk through all that was imported.
    worker.run(setup.listener)
    logging.shutdown()
    os._exit(1 if worker.faulty else 0)  # An orderly exit would wait for a thread that hangs.


def _first_load(setup: WorkerSetup, pipe: Connection) -> "Worker":
    load: Load = pipe.recv()
    predictors, failures = load_each(receive_bundles(pipe, load), setup.settings)
    refuse_if_none_serves(failures, () if failures and load.all_or_none else predictors)
    worker = Worker(predictors, setup, pipe)
    worker.models.reloads, worker.first_failures = load.reloads, failures
    return worker


class Worker:
    def __init__(
        self, predictors: Mapping[str, Predictor], setup: WorkerSetup, pipe: Connection
    ) -> None:
        settings = setup.settings
        app = create_app(predictors, settings, SharedFiles(setup.metrics_folder), owns_loop=True)
        self.faulty = False
        self.first_failures: Failures = {}
        self.models: Models = app.state.models
        self._settings = settings
        self._pipe = pipe
        self._pipeline: Pipeline = app.state.pipeline
        self._metrics: Metrics = app.state.metrics
        self._server = HttpServer(app, settings, setup.balancer)
        self._staged: dict[str, Staged] = {}

    def run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=self._server.config.get_loop_factory()) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        self._send(Loaded(self.first_failures))
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._receive_commands, args=[loop], daemon=True).start()
        watching = asyncio.create_task(self._watch_health())
        await self._server.serve([listener])
        watching.cancel()

    def _receive_commands(self, loop: asyncio.AbstractEventLoop) -> None:
        """Runs in its own thread, so that requests are answered while a model loads."""
        # The supervisor or the loop has ended, or a bundle did not fit and half of it is unread.
        with suppress(EOFError, OSError, RuntimeError, MemoryError):
            while True:
                self._receive(self._pipe.recv(), loop)
        self._server.should_exit = True

    def _receive(self, message: ToWorker, loop: asyncio.AbstractEventLoop) -> None:
        if not isinstance(message, Load):
            loop.call_soon_threadsafe(self._execute, message)
            return
        bundles = receive_bundles(self._pipe, message)
        predictors, failures = load_each(bundles, self._settings, self.models.predictors())
        staged = {}
        for key, predictor in predictors.items():
            try:
                staged[key] = self.models.stage(key, predictor)
            except DemurError as error:
                failures[key] = bare(error)
        loop.call_soon_threadsafe(self._stage, staged, failures)

    def _stage(self, staged: dict[str, Staged], failures: Failures) -> None:
        self._staged = staged
        self._send(Loaded(failures))

    def _execute(self, command: Switch | Command) -> None:
        match command:
            case Switch(loaded, served, reloads):
                self.models.switch({key: self._staged[key] for key in loaded}, served)
                self.models.reloads, self._staged = reloads, {}
            case Command.STOP:
                self._server.should_exit = True
            case Command.COUNT_RELOAD:
                self._metrics.traffic.reload_ended("ok")
            case Command.COUNT_FAILED_RELOAD:
                self._metrics.traffic.reload_ended("failed")
            case Command.COUNT_RESTART:
                self._metrics.traffic.worker_replaced()

    async def _watch_health(self) -> None:
        faulty_for = 0
        while True:
            await asyncio.sleep(1)
            self._send(Event.LEAVING if self._server.should_exit else Event.ALIVE)
            self._metrics.publish()
            fault = self._pipeline.fault
            faulty_for = faulty_for + 1 if fault else 0
            if faulty_for == FAULT_GRACE:
                logger.error("%s This worker is making way for a new one.", fault)
                self.faulty = self._server.should_exit = True

    def _send(self, message: ToSupervisor) -> None:
        with suppress(OSError):  # Without a supervisor, `_receive_commands` stops the worker.
            self._pipe.send(message)
