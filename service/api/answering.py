"""Takes a request from its first byte to its answers."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request

from service.api.patience import deadline_passed, read_body, while_wanted
from service.api.problems import report
from service.api.schemas import BatchAnswer, Failure
from service.api.uploads import Upload, Uploads
from service.capture.keeper import Keeper
from service.core.answers import Answer
from service.core.decisions import Prediction
from service.core.errors import InputError, UnavailableError
from service.core.predictor import Predictor
from service.monitoring.metrics import Metrics
from service.runtime.admission import Ticket
from service.runtime.limits import Limits
from service.runtime.logs import request_id
from service.runtime.pipeline import Pipeline

Results = dict[int, Answer | Failure]  # By position in the request.


@dataclass(frozen=True)
class Detail:
    """How much of each answer the client asked for, and where it says the images are from."""

    top_k: int | None
    members: bool
    source: str | None


class Answering:
    def __init__(
        self, pipeline: Pipeline, metrics: Metrics, keeper: Keeper, limits: Limits
    ) -> None:
        self._pipeline = pipeline
        self._metrics = metrics
        self._keeper = keeper
        self._limits = limits
        self._uploads = Uploads(limits)

    async def one(self, request: Request, detail: Detail) -> Answer:
        with Ticket(self._pipeline.admission) as ticket:
            body = await read_body(request, ticket, self._limits.upload_timeout)
            ticket.enter_queue()
            async with while_wanted(request, self._limits.deadline):
                image = await self._uploads.image(body, request.headers)
                del body  # The ticket covers one copy.
                return await self._answer(self._pipeline.predictor, image, detail)

    async def batch(self, request: Request, detail: Detail) -> BatchAnswer:
        """At the deadline, the answers so far are kept and the other images get an error."""
        results: Results = {}
        with Ticket(self._pipeline.admission) as ticket:
            body = await read_body(request, ticket, self._limits.upload_timeout)
            ticket.enter_queue()
            try:
                async with while_wanted(request, self._limits.deadline):
                    uploads = await self._uploads.images(body, request.headers)
                    del body
                    await self._answer_in_turns(uploads, detail, ticket, results)
            except UnavailableError:
                if not results:
                    raise
        for position in range(len(uploads)):
            if position not in results:
                results[position] = self._failure(deadline_passed(self._limits.deadline))
        return BatchAnswer(results=[results[position] for position in range(len(uploads))])

    async def _answer_in_turns(
        self, uploads: list[Upload], detail: Detail, ticket: Ticket, results: Results
    ) -> None:
        """Only a few images queue at a time, so other requests get their turn between them."""
        predictor, share = self._pipeline.predictor, self._pipeline.decoder.share()
        at_once = min(self._pipeline.images_per_turn, len(uploads))
        ticket.expect_batch(len(uploads), at_once)

        async def work_through(remaining: Iterator[tuple[int, Upload]]) -> None:
            for position, upload in remaining:
                results[position] = await self._attempt(predictor, upload, detail, share)
                ticket.image_done()

        remaining = enumerate(uploads)
        # Not a TaskGroup: a cancelled one keeps the uploads alive in a reference cycle.
        await asyncio.gather(*(work_through(remaining) for _ in range(at_once)))

    async def _attempt(
        self, predictor: Predictor, upload: Upload, detail: Detail, share: asyncio.Semaphore
    ) -> Answer | Failure:
        if isinstance(upload, InputError):
            return self._failure(upload)
        try:
            return await self._answer(predictor, upload, detail, share)
        except Exception as error:
            return self._failure(error)

    async def _answer(
        self,
        predictor: Predictor,
        image: bytes,
        detail: Detail,
        share: asyncio.Semaphore | None = None,
    ) -> Answer:
        prediction = await self._pipeline.predict(predictor, image, share)
        self._metrics.answers.answered(prediction, detail.source, predictor.id)
        record = partial(_record, prediction, predictor, request_id.get(), detail.source)
        self._keeper.offer(image, prediction.defer, record)
        return Answer.of(prediction, predictor, detail.top_k, detail.members)

    def _failure(self, error: Exception) -> Failure:
        return Failure(error=report(error, self._metrics.traffic))


def _record(
    prediction: Prediction, predictor: Predictor, request: str | None, source: str | None
) -> dict[str, Any]:
    """What is kept beside a captured image."""
    answer = Answer.of(prediction, predictor, top_k=5, members=False)
    return {"request_id": request, "source": source, "answer": answer.model_dump()}
