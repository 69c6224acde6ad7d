"""HTTP connections under uvicorn, with limits on the size of headers and on idle time."""

import math
import socket
import time
from typing import Any

import httptools
import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from demur.service.server.ipc import ConnectionBalancer
from demur.service.settings import Settings

MAX_HEADER_BYTES = 64 * 1024

_UPGRADING = (b"upgrade", b"connection", b"proxy-connection")


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._idle_since = time.monotonic()
        self._header_bytes: int | None = None  # Since the last of the body. None between requests.
        self._body_arrived = self._close_after_body = False
        self.surplus = False  # It closes after the next answer that can still say so.

    def data_received(self, data: bytes) -> None:
        """Headers and trailers are counted in whole reads that hold nothing else."""
        continued, self._body_arrived = self._header_bytes is not None, False
        self._parse(data)
        if continued and self._header_bytes is not None and not self._body_arrived:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        """Closing on a client that is still sending resets it before it can read our refusal."""
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._close_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes, self._body_arrived = 0, True

    def on_message_complete(self) -> None:
        self._header_bytes = None
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if self._close_after_body or (self.surplus and not self.cycle.response_started):
                self.shutdown()

    def on_response_complete(self) -> None:
        never_asked_for_body = self._close_after_body and self.cycle.waiting_for_100_continue
        super().on_response_complete()
        self._idle_since = time.monotonic()
        if never_asked_for_body:
            self.shutdown()

    def _parse(self, data: bytes) -> None:
        """httptools skips the body of a request that offers HTTP/2, as Java's client does."""
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() != b"CONNECT":
                    data = self._start_again_without_upgrade() + data[offer.args[0] :]
                    continue
                self.send_400_response("This is not a proxy.")
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            return

    def _start_again_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] not in _UPGRADING]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own.
        return b"\r\n".join([*lines, b"", b""])

    def drop_if_stalled(self, timeout: float) -> None:
        """For unfinished headers, the rest of a refused body, or an answer that is never read."""
        in_handler = self.cycle is not None and not self.cycle.response_complete
        our_turn = in_handler and not self.flow.write_paused
        if not our_turn and time.monotonic() - self._idle_since > timeout:
            self.transport.abort()


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: FastAPI, settings: Settings, balancer: ConnectionBalancer | None = None
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=Connection,
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_lame_duck=1,
                timeout_graceful_shutdown=math.ceil(settings.longest_request),
            )
        )
        self._timeout = settings.upload_timeout
        self._balancer = balancer

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._drop_stalled_connections()
        if self._balancer:
            self._pass_on_surplus(self._balancer)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop accepting first. Open connections then get a second for a request on its way."""
        for server in self.servers:
            server.close()
        await super().shutdown(sockets)

    def _drop_stalled_connections(self) -> None:
        for connection in self._connections():
            connection.drop_if_stalled(self._timeout)

    def _pass_on_surplus(self, balancer: ConnectionBalancer) -> None:
        staying = [each for each in self._connections() if not each.surplus]
        for connection in staying[: balancer.surplus(len(staying))]:
            connection.surplus = True

    def _connections(self) -> list[Connection]:
        return [each for each in self.server_state.connections if isinstance(each, Connection)]
