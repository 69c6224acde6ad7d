"""Keeps the workers running, changes their model on SIGHUP, and drains them on SIGTERM."""

import logging
import signal
import socket
import sys
import time
from types import FrameType

from service.core.bundle import Bundle, read_bundle
from service.core.errors import DemurError
from service.server.balance import Seat
from service.server.child import Child
from service.server.messages import Order
from service.server.sizing import choose_workers
from service.settings import Settings

_TICK = 0.05  # Seconds.
_TIME_TO_EXIT = 5  # Seconds.
_FAILED_STARTS = 3  # In a row, for each worker, before the service gives up.

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket, bundle: Bundle) -> None:
        workers = settings.workers or choose_workers(bundle, settings)
        self._settings = settings.model_copy(update={"workers": workers})
        self._seats = Seat.for_each_of(workers)
        self._listener = listener
        self._bundle = bundle
        self._children: list[Child] = []
        self._departing: list[Child] = []  # Replaced already, and still draining.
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
                if self._reload_asked and all(child.serving for child in self._children):
                    self._reload_asked = False
                    self._reload()
                self._tend()
        finally:
            self._drain()

    def _on_stop(self, number: int, _: FrameType | None) -> None:
        self._hurried = self._stopping and number == signal.SIGINT
        self._stopping = True

    def _on_hangup(self, *_: object) -> None:
        self._reload_asked = True

    def _start(self) -> None:
        for seat in self._seats:
            self._children.append(self._spawn(seat))
        while not all(child.serving for child in self._children):
            self._listen()
            if self._stopping:
                return
            for child in self._children:
                if cause := _why_lost(child):
                    raise DemurError(cause)
        host, port = self._settings.host, self._listener.getsockname()[1]
        logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def _spawn(self, seat: Seat) -> Child:
        return Child(self._settings, self._listener, seat, self._bundle)

    def _listen(self) -> None:
        """Time is counted in ticks, so a machine that was suspended does not look frozen."""
        time.sleep(_TICK)
        for child in self._children + self._departing:
            child.listen(_TICK)
        for child in [c for c in self._departing if c.frozen or not c.process.is_alive()]:
            self._departing.remove(child)
            child.bury()

    def _tend(self) -> None:
        self._listen()
        for position, child in enumerate(self._children):
            if (cause := _why_lost(child)) and not self._stopping:
                self._failed_starts = 0 if child.serving else self._failed_starts + 1
                if self._failed_starts >= _FAILED_STARTS * len(self._seats):
                    raise DemurError(f"Workers no longer start. {cause}")
                logger.error("%s Starting another.", cause)
                if child.leaving:
                    self._departing.append(child)
                else:
                    child.bury()
                self._children[position] = self._spawn(self._seats[position])
                self._children[position].tell(Order.COUNT_RESTART)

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
        self._tell_all(Order.SWITCH)
        self._children[0].tell(Order.COUNT_RELOAD)

    def _load_everywhere(self, bundle: Bundle) -> str | None:
        """What went wrong, if anything did."""
        asked = list(self._children)
        for child in asked:
            child.load(bundle)
        while any(child.loading for child in self._children):
            self._tend()
            if self._stopping:
                return "The service is stopping."
        if self._children != asked:
            return "A worker ended while it loaded."
        return next((child.failure for child in asked if child.failure), None)

    def _keep_old_model(self, cause: str) -> None:
        logger.error("The reload failed, and the old model keeps serving. %s", cause)
        self._tell_all(Order.DISCARD)
        self._children[0].tell(Order.COUNT_FAILED_RELOAD)

    def _tell_all(self, order: Order) -> None:
        for child in self._children:
            child.tell(order)

    def _drain(self) -> None:
        self._listener.close()
        if self._stopping:
            logger.info("Stopping, once the accepted requests are answered.")
        self._tell_all(Order.STOP)
        give_up_at = time.monotonic() + self._settings.longest_request + _TIME_TO_EXIT
        while time.monotonic() < give_up_at and not self._hurried:
            self._listen()
            draining = any(child.serving and child.process.is_alive() for child in self._children)
            if not draining and not self._departing:
                break
        for child in self._children + self._departing:
            child.bury()


def _why_lost(child: Child) -> str | None:
    pid, status = child.process.pid, child.process.exitcode
    if status is not None:
        child.listen(0)  # Its last words.
    if child.failure and not child.serving:
        return child.failure
    if status is not None:
        cause = f"by signal {-status}" if status < 0 else f"with status {status}"
        return f"Worker {pid} ended {cause}."
    if child.leaving:
        return f"Worker {pid} is leaving."
    return f"Worker {pid} is frozen." if child.frozen else None
