"""Answers `POST /predict` ahead of FastAPI's router, which costs more than a small model does."""

from functools import lru_cache

from fastapi import Request, Response
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.answering import Answering, Detail
from service.api.mounting import route_path

_DETAIL = TypeAdapter(Detail)


class Shortcut:
    """The route itself documents it, and words the refusal of a bad parameter."""

    def __init__(self, app: ASGIApp, answering: Answering) -> None:
        self._app = app
        self._answering = answering

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope.get("method") == "POST" and route_path(scope) == "/predict"
        if not is_ours or not (detail := _detail(scope["query_string"])):
            await self._app(scope, receive, send)
            return
        answer = await self._answering.one(Request(scope, receive), detail)
        response = Response(answer.model_dump_json(), media_type="application/json")
        await response(scope, receive, send)


@lru_cache(maxsize=128)
def _detail(query: bytes) -> Detail | None:
    try:
        return _DETAIL.validate_python(dict(QueryParams(query)))
    except ValidationError:
        return None
