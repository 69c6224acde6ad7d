"""What uvicorn leaves unbounded: the size of headers, and the time before and after a request."""

import math
import socket
import time
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.settings import Settings

MAX_HEADER_BYTES = 64 * 1024


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._idle_since = time.monotonic()
        self._header_bytes: int | None = None  # None except while headers arrive.
        self._close_after_body = False

    def data_received(self, data: bytes) -> None:
        """The read in which headers begin is not counted: it may also end the request before."""
        continued = self._header_bytes is not None
        super().data_received(data)
        if continued and self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        """Closing on a client that is still sending resets it before it can read our refusal."""
        super().on_headers_complete()
        self._header_bytes = None
        self._close_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._close_after_body:
            self.shutdown()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._idle_since = time.monotonic()

    def drop_if_stalled(self, timeout: float) -> None:
        """For unfinished headers, the rest of a refused body, or an answer that is never read."""
        in_handler = self.cycle is not None and not self.cycle.response_complete
        our_turn = in_handler and not self.flow.write_paused
        if not our_turn and time.monotonic() - self._idle_since > timeout:
            self.transport.abort()


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, settings: Settings) -> None:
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

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._drop_stalled_connections()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop accepting first. Open connections then get a second for a request on its way."""
        for server in self.servers:
            server.close()
        await super().shutdown(sockets)

    def _drop_stalled_connections(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.drop_if_stalled(self._timeout)
