"""`/predict` and `/predict/batch`."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from demur.decisions.record import Decision
from demur.errors import InputError, UnavailableError
from demur.inference.answers import Answer
from demur.inference.predictor import Prediction, Predictor
from demur.service.api.errors import Problem, documented, report
from demur.service.api.middleware import Traits
from demur.service.api.models import ServedModel
from demur.service.api.recording import IMAGE, Part, parts_of
from demur.service.api.requests import Deadline, RequestReader, Source, Upload, UploadParser
from demur.service.monitoring.metrics import TrafficMetrics
from demur.service.runtime.admission import Limits, Reservation
from demur.service.runtime.logs import request_id
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.recorder import Recorder
from demur.service.runtime.scheduling import Job
from demur.tensors import Pixels

_FILE = {"type": "string", "format": "binary"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}


class Failure(BaseModel):
    error: Problem


class BatchAnswer(BaseModel):
    results: list[Answer | Failure] = Field(description="In the order sent.")


Results = dict[int, Answer | Failure]  # By position in the request.


class AnswerOptions(BaseModel, frozen=True):
    """How much of each answer the client asked for, by when, and where the images are from."""

    top_k: int | None = Field(None, ge=1, description="Keep only the k most probable classes.")
    members: bool = Field(False, description="Add each member's probabilities.")
    explain: bool = Field(False, description="Add why. It runs the model a second time.")
    source: Source | None = Field(
        None, description="A camera or a customer. It splits the OOD metrics."
    )
    deadline_ms: Deadline = None


class OneOptions(AnswerOptions, frozen=True):
    part: Part | None = Field(None, description="Your id of what the image shows, for the record.")


class BatchOptions(AnswerOptions, frozen=True):
    part: list[Part] = Field([], description="For the record: give it once for each image.")


@dataclass(frozen=True, slots=True)
class Traffic:
    """One request to a model, whose answers count in the metrics, the captures and the record."""

    model: ServedModel
    job: Job
    source: str | None

    async def count(self, image: bytes | Pixels, prediction: Prediction) -> str | None:
        """Gives any capture id. With a deadline, it does not wait for the capture's disk."""
        predictor, sampler = self.job.predictor, self.model.sampler
        self.model.answers.answered(prediction, self.source, predictor.id)
        details = partial(_details, prediction, predictor, request_id.get(), self.source)
        capture = sampler.offer(image, predictor.manifest.decode, prediction.defer, details)
        return await sampler.capture_id(capture, not self.job.has_deadline) if capture else None

    def decision(self, result: Answer | Failure, part: str | None) -> Decision:
        model = self.model.in_record(self.job.predictor)
        source, request = self.source, request_id.get()
        if isinstance(result, Answer):
            return Decision.of(result, model, part=part, source=source, request_id=request)
        return Decision(model, part, error=result.error.code, source=source, request_id=request)


class PredictHandler:
    """Takes a request from its first byte to its answers.

    They are recorded once no deadline can end it any more, so none is recorded and then refused.
    """

    def __init__(
        self, pipeline: Pipeline, metrics: TrafficMetrics, recorder: Recorder | None, limits: Limits
    ) -> None:
        self._pipeline = pipeline
        self._metrics = metrics
        self._recorder = recorder
        self._reader = RequestReader(pipeline, limits)
        self._uploads = UploadParser(limits)

    async def one(self, request: Request, options: OneOptions) -> Answer:
        if options.part and request.scope["query_string"].count(b"part=") > 1:
            parts_of(request.query_params.getlist("part"), 1)
        async with self._reader.admit(request, options.deadline_ms) as admitted:
            if options.explain:
                admitted.reservation.expect_explanations(for_batch=False)
            image = await self._uploads.image(admitted.take_body(), request.headers)
            if self._recorder:
                request.scope[IMAGE] = image
            traffic = Traffic(admitted.model, admitted.job(), options.source)
            answer = await self._answer(traffic, image, options)
        if self._recorder:
            await self._recorder.keep([(traffic.decision(answer, options.part), image)])
        return answer

    async def batch(self, request: Request, options: BatchOptions) -> BatchAnswer:
        """At the deadline, the answers so far are kept and the other images get an error."""
        results: Results = {}
        try:
            async with self._reader.admit(request, options.deadline_ms) as admitted:
                uploads = await self._uploads.images(admitted.take_body(), request.headers)
                parts = parts_of(options.part, len(uploads))
                if options.explain:
                    admitted.reservation.expect_explanations(for_batch=True)
                traffic = Traffic(admitted.model, admitted.job(), options.source)
                await self._answer_all(traffic, uploads, options, admitted.reservation, results)
        except UnavailableError as error:
            if not results:
                raise
            results = {
                at: results.get(at) or self._failure(traffic, error) for at in range(len(uploads))
            }
        ordered = [results[position] for position in range(len(uploads))]
        await self.record(traffic, ordered, parts, uploads)
        return BatchAnswer(results=ordered)

    async def record(
        self,
        traffic: Traffic,
        results: Iterable[Answer | Failure],
        parts: Iterable[str | None],
        images: Iterable[Upload | Pixels],
    ) -> None:
        if self._recorder:
            known = (None if isinstance(image, InputError) else image for image in images)
            await self._recorder.keep(
                zip(map(traffic.decision, results, parts), known, strict=True)
            )

    async def _answer_all(
        self,
        traffic: Traffic,
        uploads: list[Upload],
        options: AnswerOptions,
        reservation: Reservation,
        results: Results,
    ) -> None:
        share = self._pipeline.decoder.share()

        async def attempt(position: int) -> None:
            results[position] = await self._attempt(traffic, uploads[position], options, share)

        await self._reader.in_turns(reservation, traffic.job, len(uploads), attempt)

    async def _attempt(
        self, traffic: Traffic, upload: Upload, options: AnswerOptions, share: asyncio.Semaphore
    ) -> Answer | Failure:
        if isinstance(upload, InputError):
            return self._failure(traffic, upload)
        try:
            return await self._answer(traffic, upload, options, share)
        except Exception as error:
            return self._failure(traffic, error)

    async def _answer(
        self,
        traffic: Traffic,
        image: bytes,
        options: AnswerOptions,
        share: asyncio.Semaphore | None = None,
    ) -> Answer:
        predictor = traffic.job.predictor
        pixels, prediction = await self._pipeline.predict(traffic.job, image, share)
        answer = Answer.of(prediction, predictor, options.top_k, options.members)
        if options.explain:
            answer.explanation = await self._pipeline.explain(predictor, pixels, answer, image)
        answer.capture_id = await traffic.count(image, prediction)
        return answer

    def _failure(self, traffic: Traffic, error: Exception) -> Failure:
        return Failure(error=report(error, self._metrics, traffic.model.key))


def _details(
    prediction: Prediction, predictor: Predictor, request: str | None, source: str | None
) -> dict[str, Any]:
    """What is kept beside a captured image."""
    answer = Answer.of(prediction, predictor, top_k=5, members=False)
    about = {"request_id": request, "source": source, "bundle": predictor.bundle_id}
    return about | {"answer": answer.model_dump()}


def prediction_routes(predicting: PredictHandler) -> APIRouter:
    router = APIRouter(
        tags=["predictions"], responses=documented(400, 404, 408, 413, 415, 422, 500, 503)
    )

    @router.post("/predict", openapi_extra=_request_body("image", _FILE, _BASE64))
    @Traits(takes_images=True, decides=True, fast_path=OneOptions)
    async def predict(request: Request, options: Annotated[OneOptions, Query()]) -> Answer:
        """Classify one image: the raw body, a multipart file, or base64 in JSON."""
        return await predicting.one(request, options)

    @router.post(
        "/predict/batch", openapi_extra=_request_body("images", _array(_FILE), _array(_BASE64))
    )
    @Traits(takes_images=True, decides=True)
    async def predict_batch(
        request: Request, options: Annotated[BatchOptions, Query()]
    ) -> BatchAnswer:
        """Classify several images. A bad one gets an error in its place."""
        return await predicting.batch(request, options)

    return router


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1}


def _request_body(key: str, in_form: dict[str, Any], in_json: dict[str, Any]) -> dict[str, Any]:
    """The handlers read their own bodies, so OpenAPI has to be told."""

    def holding(value: dict[str, Any]) -> dict[str, Any]:
        return {"schema": {"type": "object", "properties": {key: value}, "required": [key]}}

    content = {
        "multipart/form-data": holding(in_form),
        "application/json": holding(in_json),
        "application/octet-stream": {"schema": _FILE},
    }
    return {"requestBody": {"required": True, "content": content}}
