"""The routes of the Open Inference Protocol (KServe v2), as Triton's clients speak it.

The protocol has a specification of its own, so they are not in our OpenAPI.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, HTTPException, Request, Response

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
from demur.service.api.requests import AdmittedRequest, RequestReader
from demur.service.api.routes import PredictHandler
from demur.service.runtime.admission import Reservation
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.service.settings import Settings

ALIAS = "demur"  # Whichever bundle is served, so that a reload breaks no client.
ANY_VERSION = "1"  # Likewise. It is what clients written for Triton most often send.


def open_inference_routes(
    pipeline: Pipeline, predicting: PredictHandler, settings: Settings
) -> APIRouter:
    router = APIRouter(prefix="/v2", include_in_schema=False)
    handler = InferHandler(pipeline, predicting, settings)
    server = ServerMetadata(version=version("demur"))

    @router.get("")
    @router.get("/")  # Some clients add the slash, and follow no redirect.
    async def server_metadata() -> ServerMetadata:
        return server

    @router.api_route("/health/live", methods=["GET", "HEAD"])
    @router.api_route("/health/ready", methods=["GET", "HEAD"])
    @Traits(public=True, polled=True)
    async def probe() -> dict[str, bool]:
        if fault := pipeline.fault:
            raise HTTPException(503, fault)
        return {"live": True, "ready": True}

    @router.get("/models/{model}")
    @router.get("/models/{model}/versions/{version}")
    async def model_metadata(request: Request) -> ModelMetadata:
        predictor = pipeline.predictor
        check_address(request, predictor)
        return ModelMetadata(
            name=predictor.manifest.name,
            versions=[version_of(predictor)],
            inputs=describe_inputs(predictor.manifest.decode),
            outputs=OutputTensors(predictor, bool(settings.capture)).describe(),
        )

    @router.api_route("/models/{model}/ready", methods=["GET", "HEAD"])
    @router.api_route("/models/{model}/versions/{version}/ready", methods=["GET", "HEAD"])
    async def model_ready(request: Request) -> dict[str, str | bool]:
        check_address(request, pipeline.predictor)
        await probe()
        return {"name": pipeline.predictor.manifest.name, "ready": True}

    @router.post("/models/{model}/infer")
    @router.post("/models/{model}/versions/{version}/infer")
    @Traits(takes_images=True)
    async def infer(request: Request) -> Response:
        return await handler.infer(request)

    return router


class InferHandler:
    def __init__(self, pipeline: Pipeline, predicting: PredictHandler, settings: Settings) -> None:
        self._pipeline = pipeline
        self._predicting = predicting
        self._settings = settings
        self._reader = RequestReader(pipeline, settings)
        self._thread = ThreadPool("tensors", 1)  # Parsing holds a body several times over.

    async def infer(self, request: Request) -> Response:
        """Every image is answered and counted, or none is."""
        async with self._reader.admit(request) as admitted:
            predictor = self._pipeline.predictor
            check_address(request, predictor)
            call, images = await self._read(request, admitted, predictor)
            outputs = OutputTensors(predictor, bool(self._settings.capture))
            outputs.check(call.outputs)
            predictions = await self._predict_all(predictor, images, admitted.reservation)
            record = partial(self._predicting.record, predictor, source=call.parameters.source)
            capture_ids = await asyncio.gather(*map(record, images, predictions))
            respond = partial(_respond, call, predictor, outputs, predictions, capture_ids)
            return await self._thread.run(respond)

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
        self, predictor: Predictor, images: Images, reservation: Reservation
    ) -> list[Prediction]:
        if len(images) == 1:  # Like `/predict`, it need not outlast the batches of others.
            return [await self._pipeline.predict(predictor, images[0])]
        share = self._pipeline.decoder.share()
        predictions: dict[int, Prediction] = {}
        errors: dict[int, Exception] = {}

        async def attempt(position: int) -> None:
            if errors:
                return
            try:
                predictions[position] = await self._pipeline.predict(
                    predictor, images[position], share
                )
            except Exception as error:
                errors[position] = of_image(position, error)

        try:
            await self._reader.in_turns(reservation, len(images), attempt)
            if errors:
                raise errors[min(errors)]
        finally:
            errors.clear()  # Their tracebacks would keep the images alive in a reference cycle.
        return [predictions[position] for position in range(len(images))]


def _respond(
    call: InferenceRequest,
    predictor: Predictor,
    outputs: OutputTensors,
    predictions: Sequence[Prediction],
    capture_ids: Sequence[str | None],
) -> Response:
    entries, binary = outputs.write(call, predictions, capture_ids)
    document = {
        "model_name": predictor.manifest.name,
        "model_version": version_of(predictor),
        **({} if call.id is None else {"id": call.id}),
        "outputs": entries,
    }
    return write_response(document, binary)


def version_of(predictor: Predictor) -> str:
    return predictor.id.rpartition("@")[2]


def check_address(request: Request, predictor: Predictor) -> None:
    name, version, asked = predictor.manifest.name, version_of(predictor), request.path_params
    is_its_version = asked.get("version", version) in (version, ANY_VERSION)
    if asked["model"] not in (name, ALIAS) or not is_its_version:
        raise HTTPException(
            404, f"The only model here is {name!r}, or {ALIAS!r}, and its version is {version!r}."
        )
