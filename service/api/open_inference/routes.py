"""The protocol's routes. It has a specification of its own, so they are not in our OpenAPI."""

from importlib.metadata import version

from fastapi import APIRouter, HTTPException, Request, Response

from service.api.answering import Answering
from service.api.open_inference.inferring import Inferring
from service.api.open_inference.inputs import describe_inputs
from service.api.open_inference.naming import check_address, version_of
from service.api.open_inference.outputs import OutputTensors
from service.api.open_inference.schemas import ModelMetadata, ServerMetadata
from service.runtime.limits import Limits
from service.runtime.pipeline import Pipeline


def open_inference_routes(pipeline: Pipeline, answering: Answering, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/v2", include_in_schema=False)
    inferring = Inferring(pipeline, answering, limits)
    server = ServerMetadata(version=version("demur"))

    @router.get("")
    async def server_metadata() -> ServerMetadata:
        return server

    @router.get("/health/live")
    @router.get("/health/ready")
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
            outputs=OutputTensors(predictor.manifest).describe(),
        )

    @router.get("/models/{model}/ready")
    @router.get("/models/{model}/versions/{version}/ready")
    async def model_ready(request: Request) -> dict[str, str | bool]:
        check_address(request, pipeline.predictor)
        await probe()
        return {"name": pipeline.predictor.manifest.name, "ready": True}

    @router.post("/models/{model}/infer")
    @router.post("/models/{model}/versions/{version}/infer")
    async def infer(request: Request) -> Response:
        return await inferring.infer(request)

    return router
