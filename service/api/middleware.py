"""What every request passes before its route: logging, the key, load shedding, the fast path."""

import asyncio
import base64
import hmac
import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.errors import UnavailableError
from demur.service.api.errors import documented, problem_response, report
from demur.service.api.models import model_of, route_path, selected
from demur.service.monitoring.metrics import TrafficMetrics
from demur.service.runtime.logs import request_id
from demur.service.runtime.pipeline import Pipeline

Handler = TypeVar("Handler", bound=Callable[..., Any])

CLIENT_CLOSED = 499  # nginx's convention. Only the metrics and the log see it.

logger = logging.getLogger(__name__)

_PLAIN_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)

# In seconds. Refusals that leave together interrupt the model once, not each in turn.
_REFUSAL_INTERVAL = 0.05
_REFUSALS_A_SECOND = 100
_BURST = 400  # So many refusals at once hold nobody.
_LONGEST_HOLD = 4.0


@dataclass(frozen=True)
class Traits:
    """What the middleware must know of a route. It decorates the route's handler."""

    public: bool = False  # It needs no API key.
    polled: bool = False  # It is logged at the debug level while it answers 200.
    takes_images: bool = False  # It is refused under overload, before its body is read.
    decides: bool = False  # Its answers and its refusals are in the record.
    fast_path: type[BaseModel] | None = None  # Its query's model: see `FastPath`.

    def __call__(self, handler: Handler) -> Handler:
        vars(handler)["traits"] = self
        return handler


class Route(NamedTuple):
    label: str  # In metrics and logs. Never the raw path, as each makes a series.
    traits: Traits
    handler: Callable[..., Any] | None = None


class RouteTable:
    """The routers' own routes, for the middleware, which acts before routing."""

    def __init__(self, routers: Iterable[APIRouter]) -> None:
        self._fixed: dict[str, Route] = {}
        self._templates: dict[re.Pattern[str], Route] = {}
        self._other = Route("other", Traits())
        for each in (each for router in routers for each in router.routes):
            assert isinstance(each, APIRoute)
            traits = getattr(each.endpoint, "traits", Traits())
            route = Route(each.path.replace("/versions/{version}", ""), traits, each.endpoint)
            if each.param_convertors:
                self._templates[each.path_regex] = route
            else:
                self._fixed[each.path] = route

    def find(self, path: str) -> Route:
        if route := self._fixed.get(path):
            return route
        matching = (route for pattern, route in self._templates.items() if pattern.fullmatch(path))
        return next(matching, self._other)


class RequestLogging:
    """Gives each request an id, an answer whatever it raises, a count and a line in the log."""

    def __init__(self, app: ASGIApp, routes: RouteTable, metrics: TrafficMetrics) -> None:
        self._app = app
        self._routes = routes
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
            problem = report(error, self._metrics, _key(scope))
            code = problem.code
            await problem_response(problem, error, route_path(scope))(scope, receive, send_with_id)
        finally:
            self._record(scope, status, code, time.perf_counter() - started)
            request_id.reset(token)

    def _record(self, scope: Scope, status: int, code: str | None, seconds: float) -> None:
        route, traits, _ = self._routes.find(route_path(scope))
        key = _key(scope)
        self._metrics.request_ended(key, route, status, seconds)
        level = logging.DEBUG if traits.polled and status == 200 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {
                "method": scope["method"],
                "route": route,
                **({"model": key} if key else {}),
                "status": status,
                "code": code,
                "duration_ms": round(seconds * 1000, 1),
                "client": scope["client"][0] if scope.get("client") else None,
            }
            logger.log(level, "request", extra={"fields": fields})


def _key(scope: Scope) -> str:
    """Never a name that only a client gave, as each makes a series."""
    return model.key if (model := selected(scope)) else ""


def _identify(scope: Scope) -> str:
    """The caller's own id, if it is safe in a header and in a log."""
    given = Headers(scope=scope).get("x-request-id", "")
    return given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)


class RequireKey:
    """Guards all but the public routes, and so unknown paths too."""

    def __init__(self, app: ASGIApp, routes: RouteTable, key: str) -> None:
        self._app = app
        self._routes = routes
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and not self._routes.find(route_path(scope)).traits.public
        if guarded and not hmac.compare_digest(_presented_key(scope), self._key):
            # A browser cannot send a bearer token for a page, but it can ask for a password.
            challenge = 'Basic realm="Demur"' if route_path(scope) == "/docs" else "Bearer"
            raise HTTPException(
                401,
                "Send the API key in the header `Authorization: Bearer <key>`.",
                {"www-authenticate": challenge},
            )
        await self._app(scope, receive, send)


def document_key(openapi: dict[str, Any], routes: RouteTable) -> None:
    """The key is checked before routing, so OpenAPI has to be told."""
    openapi["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in openapi["paths"].items():
        if not routes.find(path).traits.public:
            for operation in operations.values():
                operation["security"] = [{"key": []}]
                operation["responses"]["401"] = documented(401)[401]


def _presented_key(scope: Scope) -> bytes:
    header = Headers(scope=scope).get("authorization", "").encode("latin-1")
    scheme, _, credentials = header.partition(b" ")
    match scheme.lower():
        case b"bearer":
            return credentials.strip()
        case b"basic":
            try:
                return base64.b64decode(credentials).partition(b":")[2]
            except ValueError:
                return b""
    return b""


class LoadShedding:
    """Refuses a request from its headers alone, so that a refusal costs little."""

    def __init__(self, app: ASGIApp, routes: RouteTable, pipeline: Pipeline) -> None:
        self._app = app
        self._routes = routes
        self._pipeline = pipeline
        self._throttle = RetryThrottle()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope.get("method") == "POST"
        if not (is_post and self._routes.find(route_path(scope)).traits.takes_images):
            await self._app(scope, receive, send)
            return
        key, admission = model_of(scope).key, self._pipeline.admission
        # One with a deadline is judged by that, and no refusal of it may be held back.
        connection = (
            None if b"deadline_ms=" in scope["query_string"] else (scope.get("client"), key)
        )
        if connection and (hold := self._throttle.hold(connection, time.monotonic())):
            await asyncio.sleep(hold)
        try:
            declared = Headers(scope=scope).get("content-length", "")
            admission.check_body(key, int(declared.lstrip("0") or 0))  # int() limits the digits.
            self._pipeline.check_health()
            if connection:
                admission.check_queue(key)
            await self._app(scope, receive, send)
        except UnavailableError as error:
            if connection:
                self._throttle.refused(connection, time.monotonic(), error.retry_after)
                await asyncio.sleep(-time.monotonic() % _REFUSAL_INTERVAL)
            raise


class RetryThrottle:
    """Clients that retry without a pause would leave the model no CPU.

    So once refusals come too fast, a refused connection's next request is held before it is judged.
    """

    def __init__(self) -> None:
        self._paid_until = 0.0  # When the refusals so far would be over, at the allowed rate.
        self._held_until: dict[object, float] = {}  # In the order refused.

    def refused(self, connection: object, now: float, retry_after: float = 1) -> None:
        """No hold outlasts `Retry-After`, so a client that heeds it is never held."""
        burst_began = max(self._paid_until, now - _BURST / _REFUSALS_A_SECOND)
        self._paid_until = min(burst_began + 1 / _REFUSALS_A_SECOND, now + _LONGEST_HOLD)
        if self._paid_until > now:
            self._held_until[connection] = min(self._paid_until, now + math.ceil(retry_after))
        while self._held_until and self._held_until[oldest := next(iter(self._held_until))] <= now:
            del self._held_until[oldest]

    def hold(self, connection: object, now: float) -> float:
        """The seconds to wait before looking at this connection's request."""
        return max(0.0, self._held_until.pop(connection, now) - now)


class FastPath:
    """Calls a POST handler without FastAPI's router, which costs more than a small model does.

    The handler takes the request and its query, and returns a pydantic model. A bad query takes the
    ordinary way, where FastAPI words the refusal.
    """

    def __init__(self, app: ASGIApp, routes: RouteTable) -> None:
        self._app = app
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            _, traits, handler = self._routes.find(route_path(scope))
            model = traits.fast_path
            if handler and model and (query := _read_query(model, scope["query_string"])):
                answer = await handler(Request(scope, receive), query)
                response = Response(answer.model_dump_json(), media_type="application/json")
                await response(scope, receive, send)
                return
        await self._app(scope, receive, send)


@lru_cache(maxsize=128)
def _read_query(model: type[BaseModel], query: bytes) -> BaseModel | None:
    try:
        return model.model_validate(dict(QueryParams(query)))
    except ValidationError:
        return None
