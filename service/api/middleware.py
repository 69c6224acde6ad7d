"""Counts and times requests."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.monitoring.traffic import TrafficMetrics


class RequestMetrics:
    def __init__(self, app: ASGIApp, metrics: TrafficMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        status = 500  # What the client gets if the app raises.

        async def note_status(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            # The route's own path: raw URLs would make a series each.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.request_ended(route, status, time.perf_counter() - started)
