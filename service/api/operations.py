"""The routes for operators: what is served, whether it works, and its metrics."""

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from service.api.problems import documented
from service.api.schemas import ModelInfo, Status
from service.monitoring.metrics import Metrics
from service.runtime.pipeline import Pipeline


def operation_routes(pipeline: Pipeline, metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["operations"])

    @router.get("/model")
    async def model() -> ModelInfo:
        """The classes, the input, the promises with their thresholds, and the device in use."""
        return ModelInfo.of(pipeline.predictor)

    @router.get("/healthz", summary="Liveness", responses=documented(503))
    @router.get("/readyz", summary="Readiness", responses=documented(503))
    async def probe() -> Status:
        """Nothing answers before the model is checked and warm. Overload is not a fault."""
        if fault := pipeline.fault:
            raise HTTPException(503, fault)
        return Status()

    @router.get("/metrics", response_class=PlainTextResponse)
    def prometheus_metrics() -> Response:
        """Prometheus metrics, summed over all workers."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
