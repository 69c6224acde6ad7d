"""How long the service waits for a client's body, and how long it works for that client."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect

from service.core.errors import InputError, UnavailableError
from service.runtime.admission import Ticket


async def read_body(request: Request, ticket: Ticket, timeout: float) -> bytes:
    with io.BytesIO() as body:
        try:
            async with asyncio.timeout(timeout):
                async for chunk in request.stream():
                    ticket.hold(len(chunk))
                    body.write(chunk)
        except TimeoutError:
            raise InputError(
                "upload_timeout", f"The request body did not arrive within {timeout:g} s."
            ) from None
        return body.getvalue()


@asynccontextmanager
async def while_wanted(request: Request, deadline: float) -> AsyncIterator[None]:
    """Cancels the block when the client leaves or the deadline passes. Read the body first."""
    gone = False

    async def watch(limit: asyncio.Timeout) -> None:
        nonlocal gone
        await request.receive()  # After the body, the only message left is the disconnect.
        gone = True
        if not limit.expired():
            limit.reschedule(0)

    try:
        async with asyncio.timeout(deadline) as limit:
            watcher = asyncio.create_task(watch(limit))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if gone:
            raise ClientDisconnect from None
        raise deadline_passed(deadline) from None


def deadline_passed(deadline: float) -> UnavailableError:
    return UnavailableError(
        "deadline",
        f"No answer was ready within the deadline of {deadline:g} s. Try again, with fewer images "
        "if there were several.",
    )
