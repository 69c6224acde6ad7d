"""Gives each request an id, an answer whatever it raises, a count and a line in the log."""

import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.mounting import route_path
from service.api.paths import PROBES, route_of
from service.api.problems import problem_response, report
from service.monitoring.traffic import TrafficMetrics
from service.runtime.logs import request_id

CLIENT_CLOSED = 499  # nginx's convention. Only the metrics and the log see it.

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_POLLED = (*PROBES, "/metrics")


class Reporting:
    def __init__(self, app: ASGIApp, metrics: TrafficMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        identity = _identify(scope)
        token = request_id.set(identity)
        status, code = CLIENT_CLOSED, None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", identity.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            problem = report(error, self._metrics)
            code = problem.code
            await problem_response(problem, error, route_path(scope))(scope, receive, send_with_id)
        finally:
            self._record(scope, status, code, time.perf_counter() - started)
            request_id.reset(token)

    def _record(self, scope: Scope, status: int, code: str | None, seconds: float) -> None:
        route = route_of(route_path(scope))
        self._metrics.request_ended(route, status, seconds)
        level = logging.DEBUG if route in _POLLED and status == 200 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {
                "method": scope["method"],
                "route": route,
                "status": status,
                "code": code,
                "duration_ms": round(seconds * 1000, 1),
                "client": scope["client"][0] if scope.get("client") else None,
            }
            logger.log(level, "request", extra={"fields": fields})


def _identify(scope: Scope) -> str:
    """The caller's own id, if it is safe in a header and in a log."""
    given = Headers(scope=scope).get("x-request-id", "")
    return given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
