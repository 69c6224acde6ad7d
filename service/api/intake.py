"""What every request with images goes through: admission, the time limits, and taking turns."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import Request

from service.api.patience import read_body, while_wanted
from service.runtime.admission import Ticket
from service.runtime.limits import Limits
from service.runtime.pipeline import Pipeline


@dataclass
class Arrival:
    ticket: Ticket
    _body: bytes

    def take_body(self) -> bytes:
        """Only once: the ticket covers one copy, so the body must go when it has been parsed."""
        body, self._body = self._body, b""
        return body


class Intake:
    def __init__(self, pipeline: Pipeline, limits: Limits) -> None:
        self._pipeline = pipeline
        self._limits = limits

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[Arrival]:
        """The block runs once the body is in, until the deadline passes or the client leaves."""
        with Ticket(self._pipeline.admission) as ticket:
            arrival = Arrival(ticket, await read_body(request, ticket, self._limits.upload_timeout))
            ticket.enter_queue()
            async with while_wanted(request, self._limits.deadline):
                yield arrival

    async def in_turns(
        self, ticket: Ticket, images: int, attempt: Callable[[int], Awaitable[None]]
    ) -> None:
        """Calls `attempt`, which must not raise, with the position of each image.

        Only a few images queue at a time, so other requests get their turn between them.
        """
        at_once = min(self._pipeline.images_per_turn, images)
        ticket.expect_batch(images, at_once)

        async def work_through(remaining: Iterator[int]) -> None:
            for position in remaining:
                await attempt(position)
                ticket.image_done()
                await asyncio.sleep(0)  # An image that fails on the loop has not yielded.

        remaining = iter(range(images))
        # Not a TaskGroup: a cancelled one keeps the uploads alive in a reference cycle.
        await asyncio.gather(*(work_through(remaining) for _ in range(at_once)))
