"""Ends a request whose upload stalls, whose deadline passes, or whose client leaves."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from demur.errors import InputError, UnavailableError
from demur.service.runtime.admission import Limits
from demur.service.runtime.scheduling import too_late

# Our own server puts a set under this key of the scope, and calls its members on a disconnect.
ON_DISCONNECT = "demur.on_disconnect"


class RequestTimer:
    """Cancels the current task, and `stop` then raises the reason.

    It takes one timer, where `asyncio.timeout` would take two, which a light model would feel.
    """

    def __init__(self, limits: Limits, own_deadline: float = math.inf) -> None:
        """The client's `own_deadline` is in seconds from now, and covers the upload too."""
        task = asyncio.current_task()
        assert task is not None
        self._task, self._loop, self._limits = task, task.get_loop(), limits
        self._cancelling = task.cancelling()
        self._expires = self._loop.time() + limits.upload_timeout
        self._due = self._loop.time() + own_deadline
        first = min(limits.upload_timeout, limits.deadline, own_deadline)
        self._timer = self._loop.call_later(first, self._ring)
        self._stop_watching: Callable[[], object] | None = None  # Until the body has arrived.
        self._reason: Callable[[], Exception] | None = None

    def body_arrived(self, scope: Scope, receive: Receive) -> None:
        self._expires = self._loop.time() + self._limits.deadline
        if (callbacks := scope.get(ON_DISCONNECT)) is None:
            self._stop_watching = self._loop.create_task(self._watch(receive)).cancel
        else:
            callbacks.add(self._disconnected)
            self._stop_watching = partial(callbacks.discard, self._disconnected)

    def stop(self, error: BaseException | None) -> None:
        """`error` is what ends the request, if anything does."""
        self._timer.cancel()
        if self._stop_watching:
            self._stop_watching()
        self._stop_watching, reason, self._reason = None, self._reason, None
        is_ours = reason and self._task.uncancel() <= self._cancelling
        if reason and is_ours and isinstance(error, asyncio.CancelledError):
            raise reason() from None

    async def _watch(self, receive: Receive) -> None:
        await receive()  # After the body, the only message left is the disconnect.
        self._disconnected()

    def _disconnected(self) -> None:
        self._cancel(ClientDisconnect)

    def _ring(self) -> None:
        if (left := min(self._expires, self._due) - self._loop.time()) > 0.001:
            self._timer = self._loop.call_later(min(left, self._limits.deadline), self._ring)
        elif self._due <= self._expires:
            self._cancel(too_late)
        elif self._stop_watching:
            self._cancel(partial(_deadline_passed, self._limits.deadline))
        else:
            message = f"The request body did not arrive within {self._limits.upload_timeout:g} s."
            self._cancel(partial(InputError, "upload_timeout", message))

    def _cancel(self, reason: Callable[[], Exception]) -> None:
        if self._reason is None:
            self._reason = reason
            self._task.cancel()


def _deadline_passed(deadline: float) -> UnavailableError:
    return UnavailableError(
        "deadline",
        f"No answer was ready within the deadline of {deadline:g} s. Try again, with fewer images "
        "if there were several.",
    )
