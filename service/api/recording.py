"""What the record keeps of a request: the parts that it names, and its refusal if it gets one."""

from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, Field
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.decisions.record import Decision
from demur.errors import InputError, UnavailableError
from demur.images.files import printable
from demur.service.api.errors import to_problem
from demur.service.api.middleware import RouteTable
from demur.service.api.models import route_path, selected
from demur.service.runtime.logs import request_id
from demur.service.runtime.recorder import Recorder

MAX_PART = 256  # Characters.
IMAGE = "demur.image"  # A key of a request's scope: its one image, once that is known.


def _is_utf8(part: str) -> str:
    """Or two ids in another encoding could be read as one."""
    if "\N{REPLACEMENT CHARACTER}" in part:
        raise ValueError("encode it as UTF-8")
    return part


Part = Annotated[str, Field(min_length=1, max_length=MAX_PART), AfterValidator(_is_utf8)]


def parts_of(given: list[str], images: int) -> list[str | None]:
    if len(given) not in (0, images):
        raise InputError(
            "malformed_request",
            f"Give one `part` for each image. There are {len(given)} for {images}.",
        )
    return [*given] or [None] * images


class RecordRefusals:
    """It stands behind the key's check, so that a stranger cannot fill the record."""

    def __init__(self, app: ASGIApp, routes: RouteTable, recorder: Recorder) -> None:
        self._app = app
        self._routes = routes
        self._recorder = recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            raise
        except Exception as error:
            if (
                scope.get("method") == "POST"
                and self._routes.find(route_path(scope)).traits.decides
            ):
                with suppress(UnavailableError):  # It is refused either way.
                    await self._keep(scope, to_problem(error).code)
            raise
        finally:
            scope.pop(IMAGE, None)

    async def _keep(self, scope: Scope, code: str) -> None:
        query, model = QueryParams(scope["query_string"]), selected(scope)
        refusal = Decision(
            model.in_record(model.predictor) if model else None,
            error=code,
            source=printable(query.get("source", "")[:64]) or None,
            request_id=request_id.get(),
        )
        parts = [part[:MAX_PART] or None for part in query.getlist("part") or [""]]
        await self._recorder.keep((refusal._replace(part=part), scope.get(IMAGE)) for part in parts)
