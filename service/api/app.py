"""Assembles the FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI

from service.api.middleware import RequestMetrics
from service.api.operations import operation_routes
from service.api.predictions import prediction_routes
from service.api.problems import HANDLERS
from service.core.predictor import Predictor
from service.monitoring.metrics import Metrics
from service.runtime.pipeline import Pipeline
from service.settings import Settings


def create_app(predictor: Predictor, settings: Settings) -> FastAPI:
    metrics = Metrics()
    metrics.answers.serving(predictor)
    pipeline = Pipeline(predictor, metrics.traffic, settings.max_pixels)
    app = FastAPI(
        title="Demur",
        summary="Image classification that says when not to trust it.",
        description="Clients must tolerate new fields, reasons and error codes.",
        version=version("demur"),
        lifespan=lambda _: pipeline.running(),
        exception_handlers=HANDLERS,
        redoc_url=None,
    )
    app.include_router(prediction_routes(pipeline, metrics.answers, settings))
    app.include_router(operation_routes(pipeline, metrics))
    app.add_middleware(RequestMetrics, metrics=metrics.traffic)
    return app
