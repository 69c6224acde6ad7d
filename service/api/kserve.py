"""The routes of the Open Inference Protocol (KServe v2), as Triton's clients speak it.

The protocol has a specification of its own, so they are not in our OpenAPI.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel

from demur.inference.answers import Answer
from demur.inference.predictor import Prediction, Predictor
from demur.service.api.kserve_tensors import (
    JSON_LENGTH,
    Images,
    InferenceRequest,
    ModelMetadata,
    OutputTensors,
    ServerMetadata,
    describe_inputs,
    of_image,
    read_images,
    read_request,
    write_response,
)
from demur.service.api.middleware import Traits
from demur.service.api.models import Models, Served
from demur.service.api.operations import ModelList, check_ready
from demur.service.api.recording import Part, parts_of
from demur.service.api.requests import AdmittedRequest, Deadline, RequestReader
from demur.service.api.routes import PredictHandler, Traffic
from demur.service.runtime.admission import Reservation
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.recorder import Recorder
from demur.service.runtime.scheduling import Job
from demur.service.settings import Settings

ANY_VERSION = "1"  # So that a reload breaks no client. Those written for Triton most often send it.


class InferOptions(BaseModel):
    part: list[Part] = []
    deadline_ms: Deadline = None


def open_inference_routes(
    models: Models,
    pipeline: Pipeline,
    predicting: PredictHandler,
    recorder: Recorder | None,
    settings: Settings,
) -> APIRouter:
    router = APIRouter(prefix="/v2", include_in_schema=False)
    handler = InferHandler(pipeline, predicting, settings)
    server = ServerMetadata(version=version("demur"))

    @router.get("")
    @router.get("/")  # Some clients add the slash, and follow no redirect.
    async def server_metadata() -> ServerMetadata:
        """Demur's version and extensions."""
        return server

    @router.api_route("/health/live", methods=["GET", "HEAD"])
    @router.api_route("/health/ready", methods=["GET", "HEAD"])
    @Traits(public=True, polled=True)
    async def probe(request: Request) -> dict[str, bool]:
        """As `/healthz` and `/readyz`."""
        await check_ready(pipeline, recorder if request.url.path.endswith("ready") else None)
        return {"live": True, "ready": True}

    @router.post("/repository/index")
    async def repository_index() -> list[dict[str, str]]:
        """Each model's name, version and state, as Triton's extension gives them."""
        return [
            {"name": each.name, "version": version_of(each.model), "state": "READY"}
            if each.model
            else {
                "name": each.name,
                "state": "UNAVAILABLE",
                "reason": each.reloads[-1].cause or "unloaded",
            }
            for each in ModelList.of(models).models
        ]

    @router.get("/models/{model}")
    @router.get("/models/{model}/versions/{version}")
    async def model_metadata(request: Request, served: Served) -> ModelMetadata:
        """The model's version, inputs and outputs."""
        predictor = served.predictor
        check_version(request, predictor)
        return ModelMetadata(
            name=served.name,
            versions=[version_of(predictor.id)],
            inputs=describe_inputs(predictor.manifest.decode),
            outputs=OutputTensors(predictor, bool(settings.capture)).describe(),
        )

    @router.api_route("/models/{model}/ready", methods=["GET", "HEAD"])
    @router.api_route("/models/{model}/versions/{version}/ready", methods=["GET", "HEAD"])
    async def model_ready(request: Request, served: Served) -> dict[str, str | bool]:
        """As `/readyz`, for a model that is served."""
        check_version(request, served.predictor)
        await check_ready(pipeline, recorder)
        return {"name": served.name, "ready": True}

    @router.post("/models/{model}/infer")
    @router.post("/models/{model}/versions/{version}/infer")
    @Traits(takes_images=True, decides=True)
    async def infer(request: Request, options: Annotated[InferOptions, Query()]) -> Response:
        """Classify the images of one input tensor."""
        return await handler.infer(request, options)

    return router


class InferHandler:
    def __init__(self, pipeline: Pipeline, predicting: PredictHandler, settings: Settings) -> None:
        self._pipeline = pipeline
        self._predicting = predicting
        self._settings = settings
        self._reader = RequestReader(pipeline, settings)
        self._thread = ThreadPool("tensors", 1)  # Parsing holds a body several times over.

    async def infer(self, request: Request, options: InferOptions) -> Response:
        """Every image is answered and counted, or none is."""
        async with self._reader.admit(request, options.deadline_ms) as admitted:
            job = admitted.job()
            check_version(request, job.predictor)
            call, images = await self._read(request, admitted, job.predictor)
            parts = parts_of(options.part, len(images))
            outputs = OutputTensors(job.predictor, bool(self._settings.capture))
            outputs.check(call.outputs)
            predictions = await self._predict_all(job, images, admitted.reservation)
        traffic = Traffic(admitted.model, job, call.parameters.source)
        capture_ids = await asyncio.gather(*map(traffic.count, images, predictions))
        respond = partial(_respond, call, traffic, outputs, predictions, capture_ids)
        response = await self._thread.run(respond)
        answers = (
            Answer.of(prediction, job.predictor, 1, False).model_copy(
                update={"capture_id": capture_id}
            )
            for prediction, capture_id in zip(predictions, capture_ids, strict=True)
        )
        await self._predicting.record(traffic, answers, parts, images)
        return response

    async def _read(
        self, request: Request, admitted: AdmittedRequest, predictor: Predictor
    ) -> tuple[InferenceRequest, Images]:
        limits, body = self._settings, admitted.take_body()

        def parse() -> tuple[InferenceRequest, Images]:
            json_length = request.headers.get(JSON_LENGTH)
            call, binary = read_request(body, json_length, limits.max_json_depth)
            images = read_images(call.inputs, binary, predictor.manifest.decode, limits.max_images)
            call.inputs.clear()  # The reservation covers one copy.
            return call, images

        return await self._thread.run(parse)

    async def _predict_all(
        self, job: Job, images: Images, reservation: Reservation
    ) -> list[Prediction]:
        if len(images) == 1:  # Like `/predict`, it need not outlast the batches of others.
            return [(await self._pipeline.predict(job, images[0]))[1]]
        share = self._pipeline.decoder.share()
        predictions: dict[int, Prediction] = {}
        errors: dict[int, Exception] = {}

        async def attempt(position: int) -> None:
            if errors:
                return
            try:
                _, predictions[position] = await self._pipeline.predict(
                    job, images[position], share
                )
            except Exception as error:
                errors[position] = of_image(position, error)

        try:
            await self._reader.in_turns(reservation, job, len(images), attempt)
            if errors:
                raise errors[min(errors)]
        finally:
            errors.clear()  # Their tracebacks would keep the images alive in a reference cycle.
        return [predictions[position] for position in range(len(images))]


def _respond(
    call: InferenceRequest,
    traffic: Traffic,
    outputs: OutputTensors,
    predictions: Sequence[Prediction],
    capture_ids: Sequence[str | None],
) -> Response:
    entries, binary = outputs.write(call, predictions, capture_ids)
    document = {
        "model_name": traffic.model.key or traffic.job.predictor.manifest.name,
        "model_version": version_of(traffic.job.predictor.id),
        **({} if call.id is None else {"id": call.id}),
        "outputs": entries,
    }
    return write_response(document, binary)


def version_of(model_id: str) -> str:
    return model_id.rpartition("@")[2]


def check_version(request: Request, predictor: Predictor) -> None:
    version = version_of(predictor.id)
    if request.path_params.get("version", version) not in (version, ANY_VERSION):
        raise HTTPException(404, f"This model's version is {version!r}.")
