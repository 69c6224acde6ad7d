"""Makes a request look as its client sent it, before a proxy passed it on."""

import re
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from demur.service.settings import PATH_PREFIX, NetworkOptions

_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?", re.ASCII)


def behind_proxy(app: ASGIApp, options: NetworkOptions, is_route: Callable[[str], bool]) -> ASGIApp:
    if options.root_path or options.trusted_proxies:
        return BehindProxy(app, options, is_route)
    return app


class BehindProxy:
    """uvicorn's middleware reads the client and the scheme. This adds the host and the prefix."""

    def __init__(self, app: Any, options: NetworkOptions, is_route: Callable[[str], bool]) -> None:
        self._app: Any = ProxyHeadersMiddleware(app, options.trusted_proxies or [])
        self._root_path = options.root_path or ""
        self._is_route = is_route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            prefix = self._root_path
            if scope["client"] and scope["client"][0] in self._app.trusted_hosts:
                if host := _forwarded(scope, "host", _HOST):
                    MutableHeaders(scope=scope)["host"] = host
                prefix = prefix or _forwarded(scope, "prefix", PATH_PREFIX)
            if prefix:
                self._put_under(prefix, scope)
        await self._app(scope, receive, send)

    def _put_under(self, prefix: str, scope: Scope) -> None:
        """Some proxies take the prefix off, and others leave it. Probes come without it."""
        scope["root_path"], path = prefix, scope["path"]
        if not f"{path}/".startswith(f"{prefix}/") or self._is_route(path):
            scope["path"], scope["raw_path"] = prefix + path, prefix.encode() + scope["raw_path"]


def _forwarded(scope: Scope, name: str, form: re.Pattern[str]) -> str:
    """Of several values, the last is the one that the trusted proxy wrote."""
    values = ",".join(Headers(scope=scope).getlist(f"x-forwarded-{name}"))
    value = values.rpartition(",")[2].strip().removesuffix("/")
    return value if form.fullmatch(value) else ""
