"""What the app needs to work inside another: its own paths, and a start without a lifespan."""

from starlette.types import ASGIApp, Receive, Scope, Send

from service.runtime.pipeline import Pipeline


def route_path(scope: Scope) -> str:
    """The path as the router sees it, without the prefix of a mount or a proxy."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path


class StartOnDemand:
    """Nobody runs the lifespan of a mounted app, so its first request starts the pipeline."""

    def __init__(self, app: ASGIApp, pipeline: Pipeline) -> None:
        self._app = app
        self._pipeline = pipeline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self._pipeline.start()
        await self._app(scope, receive, send)
