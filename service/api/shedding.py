"""Refuses a request from its headers alone, before routing, so that a refusal costs little."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from service.runtime.pipeline import Pipeline


class Shedding:
    def __init__(self, app: ASGIApp, pipeline: Pipeline) -> None:
        self._app = app
        self._pipeline = pipeline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and scope["path"].startswith("/predict"):
            admission = self._pipeline.admission
            admission.check_body(int(Headers(scope=scope).get("content-length", 0)))
            self._pipeline.check_health()
            admission.check_queue()
        await self._app(scope, receive, send)
