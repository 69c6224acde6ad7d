"""The supervisor's workers: starts and replaces them, has them change the model, drains them."""

import logging
import multiprocessing
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from demur.errors import DemurError
from demur.service.monitoring.sharing import MetricsFolder
from demur.service.repository import (
    Change,
    Failures,
    Repository,
    StoredBundle,
    refuse_if_none_serves,
)
from demur.service.server.ipc import (
    Command,
    ConnectionBalancer,
    Event,
    Load,
    Loaded,
    StartFailed,
    Switch,
    ToWorker,
    WorkerSetup,
    send_bundles,
)
from demur.service.server.signals import Signals, terminal_signals_blocked
from demur.service.server.sizing import choose_workers
from demur.service.settings import Settings

# The seconds without a sign of life after which a worker counts as frozen.
SILENCE_LIMIT = 60
LOADING_LIMIT = 600

_TICK = 0.05  # Seconds.
_TIME_TO_EXIT = 5  # Seconds.
_FAILED_STARTS = 3  # In a row, for each worker, before a service with no worker gives up.
_LONGEST_PAUSE = 30  # Seconds, between failed starts.

logger = logging.getLogger(__name__)


class WorkerProcess:
    """A worker, as the supervisor sees it."""

    def __init__(self, setup: WorkerSetup) -> None:
        self.loading = self.serving = self.leaving = False
        self.failures: Failures = {}  # Of the last load.
        self.start_failure: str | None = None
        self._silence = 0.0
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_work, args=(setup, far_end))
        with far_end, terminal_signals_blocked():
            self.process.start()
        self._sender = ThreadPoolExecutor(1)  # A frozen worker must not block the supervisor.

    def tell(self, message: ToWorker) -> None:
        self._sender.submit(self.pipe.send, message)

    def load(self, load: Load, bundles: Mapping[str, StoredBundle]) -> None:
        self.loading = True
        self._sender.submit(send_bundles, self.pipe, load, bundles)

    def listen(self, elapsed: float) -> None:
        """Take in what the worker has said in the last `elapsed` seconds."""
        self._silence += elapsed
        with suppress(EOFError, OSError):  # It has ended, and `process` will say so.
            while self.pipe.poll():
                match self.pipe.recv():
                    case Loaded(failures):
                        self.loading, self.serving, self.failures = False, True, failures
                    case Event.LEAVING:
                        self.leaving = True
                    case StartFailed(cause):
                        self.loading, self.start_failure = False, cause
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


@dataclass
class _Slot:
    """The place of one worker, and of each that replaces it."""

    setup: WorkerSetup
    worker: WorkerProcess | None = None
    failed_starts: int = 0  # In a row.
    next_start: float = 0


class WorkerPool:
    def __init__(
        self,
        settings: Settings,
        listener: socket.socket,
        metrics: MetricsFolder,
        signals: Signals,
    ) -> None:
        self._repository, self._first, suited = Repository(settings), Change(), []
        self._copies: dict[str, StoredBundle] = {}  # Of those that are served.
        for key, bundle in self._repository.scan(self._first):
            self._copies[key] = StoredBundle(bundle)
            suited.append(choose_workers(bundle, settings))
        refuse_if_none_serves(self._first.failures, self._first.found)
        workers = min(suited)  # The heaviest model decides.
        self._settings = settings.model_copy(update={"workers": workers})
        self._slots = [
            _Slot(WorkerSetup(self._settings, listener, balancer, metrics.path))
            for balancer in ConnectionBalancer.for_each_of(workers)
        ]
        self._listener = listener
        self._metrics = metrics
        self._signals = signals
        self._departing: list[WorkerProcess] = []  # Replaced already, and still draining.

    def run(self) -> None:
        try:
            self._start()
            while not self._signals.stop:
                if self._signals.reload and self._serving == len(self._slots):
                    self._signals.reload = False
                    self._reload()
                self._replace_lost_workers()
        finally:
            self._drain()

    @property
    def _workers(self) -> list[WorkerProcess]:
        return [slot.worker for slot in self._slots if slot.worker]

    @property
    def _serving(self) -> int:
        return sum(worker.serving for worker in self._workers)

    def _start(self) -> None:
        change = self._first
        for slot in self._slots:
            slot.worker = WorkerProcess(slot.setup)
            slot.worker.load(Load(len(self._copies), {}), self._copies)
        while self._serving < len(self._slots):
            self._poll()
            if self._signals.stop:
                return
            for worker in self._workers:
                if cause := _why_lost(worker):
                    raise DemurError(cause)
        for worker in self._workers:
            change.failures |= worker.failures
        refuse_if_none_serves(change.failures, change.found.keys() - change.failures)
        self._repository.commit(change)
        self._switch({})
        host, port = self._settings.host, self._listener.getsockname()[1]
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def _poll(self) -> None:
        """Time is counted in ticks, so a machine that was suspended does not look frozen."""
        time.sleep(_TICK)
        self._metrics.restore()
        for worker in self._workers + self._departing:
            worker.listen(_TICK)
        for worker in [c for c in self._departing if c.frozen or not c.process.is_alive()]:
            self._departing.remove(worker)
            worker.reap()

    def _replace_lost_workers(self) -> None:
        self._poll()
        for slot in self._slots:
            if self._signals.stop:
                return
            if slot.worker and (cause := _why_lost(slot.worker)):
                self._vacate(slot, slot.worker, cause)
            elif slot.worker and slot.worker.serving:
                slot.failed_starts = 0
            if not slot.worker and time.monotonic() >= slot.next_start:
                self._fill(slot)

    def _vacate(self, slot: _Slot, worker: WorkerProcess, cause: str) -> None:
        slot.worker = None
        if worker.leaving:
            self._departing.append(worker)
        else:
            worker.reap()
        if worker.serving:
            logger.error("%s Starting another.", cause)
        else:
            self._start_failed(slot, cause)

    def _fill(self, slot: _Slot) -> None:
        try:
            slot.worker = WorkerProcess(slot.setup)
        except (OSError, MemoryError, RuntimeError) as error:  # No descriptor, memory or thread.
            self._start_failed(slot, f"A worker cannot be started: {error!r}.")
        else:
            copies, reloads = self._copies, self._repository.reloads
            slot.worker.load(Load(len(copies), reloads, all_or_none=True), copies)
            slot.worker.tell(Command.COUNT_RESTART)

    def _start_failed(self, slot: _Slot, cause: str) -> None:
        """What the machine lacks may come back, and meanwhile any other worker serves on."""
        pause = min(2**slot.failed_starts, _LONGEST_PAUSE)
        slot.failed_starts += 1
        slot.next_start = time.monotonic() + pause
        if not self._serving and all(each.failed_starts >= _FAILED_STARTS for each in self._slots):
            raise DemurError(f"Workers no longer start. {cause}")
        logger.error("%s Starting another in %d s.", cause, pause)

    def _reload(self) -> None:
        """No worker switches to a bundle until every worker has it warm."""
        logger.info("Loading %s", self._settings.models or self._settings.model)
        change = Change()
        copies = {key: StoredBundle(bundle) for key, bundle in self._repository.scan(change)}
        change.failures |= self._load_everywhere(copies)
        self._switch({key: copies[key] for key in self._repository.commit(change)})
        self._tell_one(Command.COUNT_FAILED_RELOAD if change.failures else Command.COUNT_RELOAD)

    def _load_everywhere(self, bundles: Mapping[str, StoredBundle]) -> Failures:
        asked = self._workers
        for worker in asked:
            worker.load(Load(len(bundles), {}), bundles)
        while any(worker.loading for worker in self._workers):
            self._replace_lost_workers()
            if self._signals.stop:
                return dict.fromkeys(bundles, DemurError("The service is stopping."))
        if self._workers != asked:
            return dict.fromkeys(bundles, DemurError("A worker ended while it loaded."))
        return {key: cause for worker in asked for key, cause in worker.failures.items()}

    def _switch(self, loaded: dict[str, StoredBundle]) -> None:
        self._copies = {key: (self._copies | loaded)[key] for key in self._repository.served}
        self._tell_all(Switch(list(loaded), list(self._copies), dict(self._repository.reloads)))

    def _tell_one(self, command: Command) -> None:
        for worker in self._workers[:1]:
            worker.tell(command)

    def _tell_all(self, command: ToWorker) -> None:
        for worker in self._workers:
            worker.tell(command)

    def _drain(self) -> None:
        self._listener.close()
        if self._signals.stop:
            logger.info("Stopping, once the accepted requests are answered.")
        self._tell_all(Command.STOP)
        give_up_at = time.monotonic() + self._settings.longest_request + _TIME_TO_EXIT
        while time.monotonic() < give_up_at and not self._signals.hurry:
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
    if worker.start_failure:
        return worker.start_failure
    if status is not None:
        cause = f"by signal {-status}" if status < 0 else f"with status {status}"
        return f"Worker {pid} ended {cause}."
    if worker.leaving:
        return f"Worker {pid} is leaving."
    return f"Worker {pid} is frozen." if worker.frozen else None
