"""`demur serve`: starts and replaces the workers, reloads on SIGHUP, and drains on SIGTERM."""

import logging
import multiprocessing
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

from demur.service.core.bundle import Bundle, read_bundle
from demur.service.core.devices import available_cores, device_for, has_cuda_driver, memory_limit
from demur.service.core.engine import Engine
from demur.service.core.errors import DemurError
from demur.service.core.options import run_command
from demur.service.review.capture import check_capture_folder
from demur.service.runtime.admission import LIGHT_SECONDS
from demur.service.runtime.logs import configure_logging
from demur.service.server.ipc import (
    Command,
    ConnectionBalancer,
    Event,
    LoadFailed,
    ToWorker,
    WorkerSetup,
)
from demur.service.settings import Settings

# The seconds without a sign of life after which a worker counts as frozen.
SILENCE_LIMIT = 60
LOADING_LIMIT = 600

_TICK = 0.05  # Seconds.
_TIME_TO_EXIT = 5  # Seconds.
_FAILED_STARTS = 3  # In a row, for each worker, before the service gives up.

logger = logging.getLogger("service.server.supervisor")

MOST_WORKERS = 8

_IDLE_BYTES = 256 * 2**20  # Of a worker with a light model.
_BODIES_IN_PARSING = 4  # Copies of the one body that is being parsed.
_LARGEST_LIGHT_GRAPH = 16 * 2**20
_TIMINGS = 5


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur serve", Settings, serve, argv)


def serve(settings: Settings) -> None:
    configure_logging(settings.log_level)
    check_capture_folder(settings)
    with (
        _listen(settings.host, settings.port) as listener,
        TemporaryDirectory(prefix="demur-metrics-") as metrics,
    ):
        Supervisor(settings, listener, Path(metrics), read_bundle(settings.model)).run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise DemurError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error


class WorkerProcess:
    """A worker, as the supervisor sees it."""

    def __init__(self, setup: WorkerSetup, bundle: Bundle) -> None:
        self.loading = self.serving = self.leaving = False
        self.failure: str | None = None  # Of the last load.
        self._silence = 0.0
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_work, args=(setup, far_end))
        with far_end, _terminal_signals_blocked():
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
                    case Event.LOADED:
                        self.loading, self.serving = False, True
                    case Event.LEAVING:
                        self.leaving = True
                    case LoadFailed(cause):
                        self.loading, self.failure = False, cause
                if not self.loading:
                    self._silence = 0

    @property
    def frozen(self) -> bool:
        return self._silence > (LOADING_LIMIT if self.loading else SILENCE_LIMIT)

    def reap(self) -> None:
        """Kill the process if it still runs, and free what it held."""
        self.process.kill()
        self.process.join()
        self._sender.shutdown(cancel_futures=True)
        self.pipe.close()


def _work(setup: WorkerSetup, pipe: Connection) -> None:
    from demur.service.server.worker import work  # The supervisor does without FastAPI and scipy.

    work(setup, pipe)


@contextmanager
def _terminal_signals_blocked() -> Iterator[None]:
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


class Supervisor:
    def __init__(
        self, settings: Settings, listener: socket.socket, metrics: Path, bundle: Bundle
    ) -> None:
        workers = settings.workers or choose_workers(bundle, settings)
        self._settings = settings.model_copy(update={"workers": workers})
        self._setups = [
            WorkerSetup(self._settings, listener, balancer, metrics)
            for balancer in ConnectionBalancer.for_each_of(workers)
        ]
        self._listener = listener
        self._bundle = bundle
        self._workers: list[WorkerProcess] = []
        self._departing: list[WorkerProcess] = []  # Replaced already, and still draining.
        self._failed_starts = 0
        self._reload_asked = self._stopping = self._hurried = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_stop)
        signal.signal(signal.SIGINT, self._on_stop)
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, self._on_hangup)
        try:
            self._start()
            while not self._stopping:
                if self._reload_asked and all(worker.serving for worker in self._workers):
                    self._reload_asked = False
                    self._reload()
                self._replace_lost_workers()
        finally:
            self._drain()

    def _on_stop(self, number: int, _: FrameType | None) -> None:
        self._hurried = self._stopping and number == signal.SIGINT
        self._stopping = True

    def _on_hangup(self, *_: object) -> None:
        self._reload_asked = True

    def _start(self) -> None:
        for setup in self._setups:
            self._workers.append(WorkerProcess(setup, self._bundle))
        while not all(worker.serving for worker in self._workers):
            self._poll()
            if self._stopping:
                return
            for worker in self._workers:
                if cause := _why_lost(worker):
                    raise DemurError(cause)
        host, port = self._settings.host, self._listener.getsockname()[1]
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def _poll(self) -> None:
        """Time is counted in ticks, so a machine that was suspended does not look frozen."""
        time.sleep(_TICK)
        for worker in self._workers + self._departing:
            worker.listen(_TICK)
        for worker in [c for c in self._departing if c.frozen or not c.process.is_alive()]:
            self._departing.remove(worker)
            worker.reap()

    def _replace_lost_workers(self) -> None:
        self._poll()
        for position, worker in enumerate(self._workers):
            if (cause := _why_lost(worker)) and not self._stopping:
                self._failed_starts = 0 if worker.serving else self._failed_starts + 1
                if self._failed_starts >= _FAILED_STARTS * len(self._setups):
                    raise DemurError(f"Workers no longer start. {cause}")
                logger.error("%s Starting another.", cause)
                if worker.leaving:
                    self._departing.append(worker)
                else:
                    worker.reap()
                self._workers[position] = WorkerProcess(self._setups[position], self._bundle)
                self._workers[position].tell(Command.COUNT_RESTART)

    def _reload(self) -> None:
        """No worker switches until every worker has the new model warm."""
        logger.info("Loading %s", self._settings.model)
        try:
            bundle = read_bundle(self._settings.model)
        except Exception as error:  # Whatever the folder holds, the old model serves on.
            self._keep_old_model(str(error))
            return
        if failure := self._load_everywhere(bundle):
            self._keep_old_model(failure)
            return
        self._bundle = bundle
        self._tell_all(Command.SWITCH)
        self._workers[0].tell(Command.COUNT_RELOAD)

    def _load_everywhere(self, bundle: Bundle) -> str | None:
        """What went wrong, if anything did."""
        asked = list(self._workers)
        for worker in asked:
            worker.load(bundle)
        while any(worker.loading for worker in self._workers):
            self._replace_lost_workers()
            if self._stopping:
                return "The service is stopping."
        if self._workers != asked:
            return "A worker ended while it loaded."
        return next((worker.failure for worker in asked if worker.failure), None)

    def _keep_old_model(self, cause: str) -> None:
        logger.error("The reload failed, and the old model keeps serving. %s", cause)
        self._tell_all(Command.DISCARD)
        self._workers[0].tell(Command.COUNT_FAILED_RELOAD)

    def _tell_all(self, command: Command) -> None:
        for worker in self._workers:
            worker.tell(command)

    def _drain(self) -> None:
        self._listener.close()
        if self._stopping:
            logger.info("Stopping, once the accepted requests are answered.")
        self._tell_all(Command.STOP)
        give_up_at = time.monotonic() + self._settings.longest_request + _TIME_TO_EXIT
        while time.monotonic() < give_up_at and not self._hurried:
            self._poll()
            draining = any(worker.serving and worker.process.is_alive() for worker in self._workers)
            if not draining and not self._departing:
                break
        for worker in self._workers + self._departing:
            worker.reap()


def _why_lost(worker: WorkerProcess) -> str | None:
    pid, status = worker.process.pid, worker.process.exitcode
    if status is not None:
        worker.listen(0)  # What it sent before it ended.
    if worker.failure and not worker.serving:
        return worker.failure
    if status is not None:
        cause = f"by signal {-status}" if status < 0 else f"with status {status}"
        return f"Worker {pid} ended {cause}."
    if worker.leaving:
        return f"Worker {pid} is leaving."
    return f"Worker {pid} is frozen." if worker.frozen else None


def choose_workers(bundle: Bundle, settings: Settings) -> int:
    """With a light model most of the time goes on Python, which needs a process for each core.

    A heavy one spends it in onnxruntime, where threads do as well, and share weights and queue.
    """
    most = min(available_cores(), MOST_WORKERS, _workers_that_fit(settings))
    on_cuda = device_for(settings.device, bundle.manifest.precision) != "cpu" and has_cuda_driver()
    if most == 1 or on_cuda or len(bundle.graph) > _LARGEST_LIGHT_GRAPH:
        return 1
    return most if _seconds_for_an_image(bundle) <= LIGHT_SECONDS else 1


def _workers_that_fit(settings: Settings) -> int:
    """Even if all of them reach their limits at once."""
    parsing = _BODIES_IN_PARSING * settings.max_body_bytes
    worst = _IDLE_BYTES + settings.max_held_bytes + settings.max_decode_bytes + parsing
    limit = memory_limit()
    return max(1, limit // worst) if limit else MOST_WORKERS


def _seconds_for_an_image(bundle: Bundle) -> float:
    """In CPU time on one core, so that a busy machine chooses as an idle one would."""
    engine = Engine(bundle.graph, "cpu", max_batch=1, threads=1)

    def once() -> float:
        started = time.thread_time()
        engine.run(bundle.calibration.probes.pixels[:1])
        return time.thread_time() - started

    return min(once() for _ in range(_TIMINGS))
