"""The API key, which guards everything but the probes and the page's files."""

import base64
import hmac
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from service.api.mounting import route_path
from service.api.paths import needs_no_key
from service.api.problems import documented


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and not needs_no_key(route_path(scope))
        if guarded and not hmac.compare_digest(_presented_key(scope), self._key):
            # A browser cannot send a bearer token for a page, but it can ask for a password.
            challenge = 'Basic realm="Demur"' if route_path(scope) == "/docs" else "Bearer"
            raise HTTPException(
                401,
                "Send the API key in the header `Authorization: Bearer <key>`.",
                {"www-authenticate": challenge},
            )
        await self._app(scope, receive, send)


def document_key(openapi: dict[str, Any]) -> None:
    """The key is checked before routing, so OpenAPI has to be told."""
    openapi["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in openapi["paths"].items():
        if not needs_no_key(path):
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
