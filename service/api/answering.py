"""Takes a request from its first byte to its answers."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request

from service.api.intake import Intake
from service.api.patience import deadline_passed
from service.api.problems import report
from service.api.schemas import BatchAnswer, Failure
from service.api.uploads import Upload, Uploads
from service.capture.keeper import Keeper
from service.core.answers import Answer
from service.core.arrays import Pixels
from service.core.decisions import Prediction
from service.core.errors import InputError, UnavailableError
from service.core.predictor import Predictor
from service.monitoring.metrics import Metrics
from service.runtime.admission import Ticket
from service.runtime.limits import Limits
from service.runtime.logs import request_id
from service.runtime.pipeline import Pipeline

Results = dict[int, Answer | Failure]  # By position in the request.

TopK = Annotated[int | None, Query(ge=1, description="Keep only the k most probable classes.")]
Members = Annotated[bool, Query(description="Add each member's probabilities.")]
Source = Annotated[
    str | None,
    Query(max_length=64, description="A camera or a customer. It splits the OOD metrics."),
]


@dataclass(frozen=True)
class Detail:
    """How much of each answer the client asked for, and where it says the images are from."""

    top_k: TopK = None
    members: Members = False
    source: Source = None


class Answering:
    def __init__(
        self, pipeline: Pipeline, metrics: Metrics, keeper: Keeper, limits: Limits
    ) -> None:
        self._pipeline = pipeline
        self._metrics = metrics
        self._keeper = keeper
        self._limits = limits
        self._intake = Intake(pipeline, limits)
        self._uploads = Uploads(limits)

    async def one(self, request: Request, detail: Detail) -> Answer:
        async with self._intake.admit(request) as arrival:
            image = await self._uploads.image(arrival.take_body(), request.headers)
            return await self._answer(self._pipeline.predictor, image, detail)

    async def batch(self, request: Request, detail: Detail) -> BatchAnswer:
        """At the deadline, the answers so far are kept and the other images get an error."""
        results: Results = {}
        try:
            async with self._intake.admit(request) as arrival:
                uploads = await self._uploads.images(arrival.take_body(), request.headers)
                await self._answer_all(uploads, detail, arrival.ticket, results)
        except UnavailableError:
            if not results:
                raise
        for position in range(len(uploads)):
            if position not in results:
                results[position] = self._failure(deadline_passed(self._limits.deadline))
        return BatchAnswer(results=[results[position] for position in range(len(uploads))])

    def record(
        self,
        predictor: Predictor,
        image: bytes | Pixels,
        prediction: Prediction,
        source: str | None,
    ) -> None:
        """Makes an answer count as traffic: in the metrics, in drift and for capture."""
        self._metrics.answers.answered(prediction, source, predictor.id)
        details = partial(_details, prediction, predictor, request_id.get(), source)
        self._keeper.offer(image, prediction.defer, details)

    async def _answer_all(
        self, uploads: list[Upload], detail: Detail, ticket: Ticket, results: Results
    ) -> None:
        predictor, share = self._pipeline.predictor, self._pipeline.decoder.share()

        async def attempt(position: int) -> None:
            results[position] = await self._attempt(predictor, uploads[position], detail, share)

        await self._intake.in_turns(ticket, len(uploads), attempt)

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
        self.record(predictor, image, prediction, detail.source)
        return Answer.of(prediction, predictor, detail.top_k, detail.members)

    def _failure(self, error: Exception) -> Failure:
        return Failure(error=report(error, self._metrics.traffic))


def _details(
    prediction: Prediction, predictor: Predictor, request: str | None, source: str | None
) -> dict[str, Any]:
    """What is kept beside a captured image."""
    answer = Answer.of(prediction, predictor, top_k=5, members=False)
    return {"request_id": request, "source": source, "answer": answer.model_dump()}
