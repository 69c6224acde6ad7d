"""Refuses a request from its headers alone, before routing, so that a refusal costs little."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.mounting import route_path
from service.api.paths import takes_images
from service.core.errors import UnavailableError
from service.runtime.pipeline import Pipeline

_BEAT = 0.05  # Seconds. Refusals that leave together interrupt the model once, not each in turn.
_REFUSALS_A_SECOND = 400
_LONGEST_HOLD = 1.0  # No `Retry-After` is shorter, so a client that heeds it is never held.


class Shedding:
    def __init__(self, app: ASGIApp, pipeline: Pipeline) -> None:
        self._app = app
        self._pipeline = pipeline
        self._brake = RetryBrake()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not takes_images(route_path(scope)):
            await self._app(scope, receive, send)
            return
        if hold := self._brake.hold(scope.get("client"), time.monotonic()):
            await asyncio.sleep(hold)
        admission = self._pipeline.admission
        try:
            declared = Headers(scope=scope).get("content-length", "")
            admission.check_body(int(declared.lstrip("0") or 0))  # int() limits the digits.
            self._pipeline.check_health()
            admission.check_queue()
            await self._app(scope, receive, send)
        except UnavailableError:
            self._brake.refused(scope.get("client"), time.monotonic())
            await asyncio.sleep(-time.monotonic() % _BEAT)
            raise


class RetryBrake:
    """Clients that retry without a pause would leave the model no CPU.

    So once refusals come too fast, a refused connection's next request is held before it is judged.
    """

    def __init__(self) -> None:
        self._paid_until = 0.0  # When the refusals so far would be over, at the allowed rate.
        self._held_until: dict[object, float] = {}  # Soonest first.

    def refused(self, connection: object, now: float) -> None:
        burst_began = max(self._paid_until, now - _LONGEST_HOLD)
        self._paid_until = min(burst_began + 1 / _REFUSALS_A_SECOND, now + _LONGEST_HOLD)
        if self._paid_until > now:
            self._held_until[connection] = self._paid_until
        while self._held_until and self._held_until[oldest := next(iter(self._held_until))] <= now:
            del self._held_until[oldest]

    def hold(self, connection: object, now: float) -> float:
        """The seconds to wait before looking at this connection's request."""
        return max(0.0, self._held_until.pop(connection, now) - now)
