"""The documented routes: `/predict`, `/predict/batch`, `/model`, the probes and `/metrics`."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Self

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from demur.errors import InputError, UnavailableError
from demur.images.decoding import DecodeRule
from demur.inference.answers import Answer
from demur.inference.devices import Device
from demur.inference.predictor import Prediction, Predictor
from demur.promises.live import Live
from demur.promises.rates import Promises
from demur.promises.terms import Method, scope
from demur.service.api.errors import Problem, documented, report
from demur.service.api.middleware import Traits
from demur.service.api.requests import RequestReader, Source, Upload, UploadParser
from demur.service.api.timeouts import deadline_passed
from demur.service.monitoring.metrics import Metrics
from demur.service.review.capture import CaptureSampler
from demur.service.review.live import LiveGauges
from demur.service.runtime.admission import Limits, Reservation
from demur.service.runtime.logs import request_id
from demur.service.runtime.pipeline import Pipeline
from demur.tensors import Pixels

_FILE = {"type": "string", "format": "binary"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}


class Failure(BaseModel):
    error: Problem


class BatchAnswer(BaseModel):
    results: list[Answer | Failure] = Field(description="In the order sent.")


class ModelInfo(BaseModel):
    model: str
    device: Device
    classes: list[str]
    input: DecodeRule
    members: list[str]
    promises: Promises
    calibration_images: int
    method: Method = Field(description="How the calibration images were held out.")
    scope: str = Field(description="When the promises hold.")
    caveats: list[str] = Field(description="What weakens them for this bundle.")
    live: Live | None = Field(
        None,
        description="What reviewers' labels say of the promises. Only with `--review-key`.",
        exclude_if=lambda value: value is None,
    )

    @classmethod
    def of(cls, predictor: Predictor, live: Live | None = None) -> Self:
        manifest = predictor.manifest
        return cls(
            model=predictor.id,
            device=predictor.device,
            classes=manifest.classes,
            input=manifest.decode,
            members=manifest.members,
            promises=predictor.promises,
            calibration_images=len(predictor.familiar),
            method=manifest.method,
            scope=scope(manifest.method, manifest.inspects),
            caveats=list(map(str, manifest.caveats)),
            live=live,
        )


class Status(BaseModel):
    status: str = "ok"


Results = dict[int, Answer | Failure]  # By position in the request.


class AnswerOptions(BaseModel, frozen=True):
    """How much of each answer the client asked for, and where it says the images are from."""

    top_k: int | None = Field(None, ge=1, description="Keep only the k most probable classes.")
    members: bool = Field(False, description="Add each member's probabilities.")
    explain: bool = Field(False, description="Add why. It runs the model a second time.")
    source: Source | None = Field(
        None, description="A camera or a customer. It splits the OOD metrics."
    )


class PredictHandler:
    """Takes a request from its first byte to its answers."""

    def __init__(
        self, pipeline: Pipeline, metrics: Metrics, sampler: CaptureSampler, limits: Limits
    ) -> None:
        self._pipeline = pipeline
        self._metrics = metrics
        self._sampler = sampler
        self._limits = limits
        self._reader = RequestReader(pipeline, limits)
        self._uploads = UploadParser(limits)

    async def one(self, request: Request, options: AnswerOptions) -> Answer:
        async with self._reader.admit(request) as admitted:
            if options.explain:
                admitted.reservation.expect_explanations(for_batch=False)
            image = await self._uploads.image(admitted.take_body(), request.headers)
            return await self._answer(self._pipeline.predictor, image, options)

    async def batch(self, request: Request, options: AnswerOptions) -> BatchAnswer:
        """At the deadline, the answers so far are kept and the other images get an error."""
        results: Results = {}
        try:
            async with self._reader.admit(request) as admitted:
                uploads = await self._uploads.images(admitted.take_body(), request.headers)
                if options.explain:
                    admitted.reservation.expect_explanations(for_batch=True)
                await self._answer_all(uploads, options, admitted.reservation, results)
        except UnavailableError:
            if not results:
                raise
        for position in range(len(uploads)):
            if position not in results:
                results[position] = self._failure(deadline_passed(self._limits.deadline))
        return BatchAnswer(results=[results[position] for position in range(len(uploads))])

    async def record(
        self,
        predictor: Predictor,
        image: bytes | Pixels,
        prediction: Prediction,
        source: str | None,
    ) -> str | None:
        """Counts an answer as traffic, in the metrics and for capture. Gives any capture id."""
        self._metrics.answers.answered(prediction, source, predictor.id)
        details = partial(_details, prediction, predictor, request_id.get(), source)
        capture = self._sampler.offer(image, predictor.manifest.decode, prediction.defer, details)
        return await self._sampler.capture_id(capture) if capture else None

    async def _answer_all(
        self,
        uploads: list[Upload],
        options: AnswerOptions,
        reservation: Reservation,
        results: Results,
    ) -> None:
        predictor, share = self._pipeline.predictor, self._pipeline.decoder.share()

        async def attempt(position: int) -> None:
            results[position] = await self._attempt(predictor, uploads[position], options, share)

        await self._reader.in_turns(reservation, len(uploads), attempt)

    async def _attempt(
        self, predictor: Predictor, upload: Upload, options: AnswerOptions, share: asyncio.Semaphore
    ) -> Answer | Failure:
        if isinstance(upload, InputError):
            return self._failure(upload)
        try:
            return await self._answer(predictor, upload, options, share)
        except Exception as error:
            return self._failure(error)

    async def _answer(
        self,
        predictor: Predictor,
        image: bytes,
        options: AnswerOptions,
        share: asyncio.Semaphore | None = None,
    ) -> Answer:
        pixels = await self._pipeline.decoder.decode(image, predictor.manifest.decode, share)
        prediction = await self._pipeline.predict(predictor, pixels)
        answer = Answer.of(prediction, predictor, options.top_k, options.members)
        if options.explain:
            answer.explanation = await self._pipeline.explain(predictor, pixels, answer, image)
        answer.capture_id = await self.record(predictor, image, prediction, options.source)
        return answer

    def _failure(self, error: Exception) -> Failure:
        return Failure(error=report(error, self._metrics.traffic))


def _details(
    prediction: Prediction, predictor: Predictor, request: str | None, source: str | None
) -> dict[str, Any]:
    """What is kept beside a captured image."""
    answer = Answer.of(prediction, predictor, top_k=5, members=False)
    about = {"request_id": request, "source": source, "bundle": predictor.bundle_id}
    return about | {"answer": answer.model_dump()}


def prediction_routes(predicting: PredictHandler) -> APIRouter:
    router = APIRouter(
        tags=["predictions"], responses=documented(400, 408, 413, 415, 422, 500, 503)
    )

    @router.post("/predict", openapi_extra=_request_body("image", _FILE, _BASE64))
    @Traits(takes_images=True, fast_path=AnswerOptions)
    async def predict(request: Request, options: Annotated[AnswerOptions, Query()]) -> Answer:
        """Classify one image: the raw body, a multipart file, or base64 in JSON."""
        return await predicting.one(request, options)

    @router.post(
        "/predict/batch", openapi_extra=_request_body("images", _array(_FILE), _array(_BASE64))
    )
    @Traits(takes_images=True)
    async def predict_batch(
        request: Request, options: Annotated[AnswerOptions, Query()]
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


def operation_routes(
    pipeline: Pipeline, metrics: Metrics, live_error: Callable[[], Live | None]
) -> APIRouter:
    router = APIRouter(tags=["operations"])

    @router.get("/model")
    async def model() -> ModelInfo:
        """The classes, the input, the promises with their thresholds, and the device in use."""
        return ModelInfo.of(pipeline.predictor, live_error())

    @router.head("/healthz", include_in_schema=False)
    @router.head("/readyz", include_in_schema=False)
    @router.get("/healthz", summary="Liveness", responses=documented(503))
    @router.get("/readyz", summary="Readiness", responses=documented(503))
    @Traits(public=True, polled=True)
    async def probe() -> Status:
        """Nothing answers before the model is checked and warm. Overload is not a fault."""
        if fault := pipeline.fault:
            raise HTTPException(503, fault)
        return Status()

    @router.get("/metrics", response_class=PlainTextResponse)
    @Traits(polled=True)
    def prometheus_metrics() -> Response:
        """Prometheus metrics, summed over all workers."""
        live = live_error()
        page = metrics.render() + (generate_latest(LiveGauges(live)) if live else b"")
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
