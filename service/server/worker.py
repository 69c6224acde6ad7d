"""One worker process: serves HTTP, and does what the supervisor says."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from service.api.app import create_app
from service.core.bundle import Bundle
from service.core.errors import DemurError
from service.core.predictor import Predictor
from service.monitoring.metrics import Metrics
from service.runtime.batcher import run_probe
from service.runtime.logs import configure_logging
from service.runtime.memory import return_large_blocks_to_the_system
from service.runtime.pipeline import Pipeline
from service.server.balance import Seat
from service.server.connections import HttpServer
from service.server.loading import announce, load
from service.server.messages import LoadFailed, Order, Sign, ToSupervisor, ToWorker
from service.settings import Settings

FAULT_GRACE = 5  # The seconds for which a faulty worker shows red probes before it makes way.

logger = logging.getLogger(__name__)


def work(settings: Settings, listener: socket.socket, seat: Seat, pipe: Connection) -> None:
    # uvicorn handles it while it serves, and raises it again when it has drained.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    configure_logging(settings.log_level)
    return_large_blocks_to_the_system()
    try:
        worker = Worker(load(pipe.recv(), settings), settings, seat, pipe)
    except DemurError as error:
        pipe.send(LoadFailed(str(error)))
        return
    gc.freeze()  # Or every full collection would walk through all that was imported.
    worker.run(listener)
    logging.shutdown()
    os._exit(1 if worker.faulty else 0)  # An orderly exit would wait for a thread that hangs.


class Worker:
    def __init__(
        self, predictor: Predictor, settings: Settings, seat: Seat, pipe: Connection
    ) -> None:
        app = create_app(predictor, settings, owns_loop=True)
        self.faulty = False
        self._settings = settings
        self._pipe = pipe
        self._pipeline: Pipeline = app.state.pipeline
        self._metrics: Metrics = app.state.metrics
        self._server = HttpServer(app, settings, seat)
        self._next: tuple[Predictor, float] | None = None  # With its seconds for an image.

    def run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=self._server.config.get_loop_factory()) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        announce(self._pipeline.predictor)
        self._say(Sign.LOADED)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._take_orders, args=[loop], daemon=True).start()
        watching = asyncio.create_task(self._watch_health())
        await self._server.serve([listener])
        watching.cancel()

    def _take_orders(self, loop: asyncio.AbstractEventLoop) -> None:
        """Runs in its own thread, so that requests are answered while a model loads."""
        with suppress(EOFError, OSError, RuntimeError):  # The supervisor, or the loop, has ended.
            while True:
                self._take(self._pipe.recv(), loop)
        self._server.should_exit = True

    def _take(self, message: ToWorker, loop: asyncio.AbstractEventLoop) -> None:
        if not isinstance(message, Bundle):
            loop.call_soon_threadsafe(self._obey, message)
            return
        try:
            predictor = load(message, self._settings, self._pipeline.predictor)
            loop.call_soon_threadsafe(self._stage, predictor, run_probe(predictor))
        except DemurError as error:
            loop.call_soon_threadsafe(self._say, LoadFailed(str(error)))

    def _stage(self, predictor: Predictor, seconds_per_image: float) -> None:
        self._next = predictor, seconds_per_image
        self._say(Sign.LOADED)

    def _obey(self, order: Order) -> None:
        match order:
            case Order.SWITCH if self._next:
                self._pipeline.switch(*self._next)
                self._next = None
                self._metrics.answers.serving(self._pipeline.predictor)
                announce(self._pipeline.predictor)
            case Order.DISCARD:
                self._next = None
            case Order.STOP:
                self._server.should_exit = True
            case Order.COUNT_RELOAD:
                self._metrics.traffic.reload_ended("ok")
            case Order.COUNT_FAILED_RELOAD:
                self._metrics.traffic.reload_ended("failed")
            case Order.COUNT_RESTART:
                self._metrics.traffic.worker_replaced()

    async def _watch_health(self) -> None:
        faulty_for = 0
        while True:
            await asyncio.sleep(1)
            self._say(Sign.LEAVING if self._server.should_exit else Sign.ALIVE)
            fault = self._pipeline.fault
            faulty_for = faulty_for + 1 if fault else 0
            if faulty_for == FAULT_GRACE:
                logger.error("%s This worker is making way for a new one.", fault)
                self.faulty = self._server.should_exit = True

    def _say(self, message: ToSupervisor) -> None:
        with suppress(OSError):  # Without a supervisor, `_take_orders` stops the worker.
            self._pipe.send(message)
