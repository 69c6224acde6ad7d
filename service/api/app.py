"""Assembles the FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version

from fastapi import FastAPI

from service.api.access import RequireKey, document_key
from service.api.answering import Answering
from service.api.mounting import StartOnDemand
from service.api.open_inference.routes import open_inference_routes
from service.api.operations import operation_routes
from service.api.page.routes import page_routes
from service.api.predictions import prediction_routes
from service.api.problems import HANDLERS
from service.api.reporting import Reporting
from service.api.shedding import Shedding
from service.api.shortcut import Shortcut
from service.capture.keeper import Keeper
from service.core.predictor import Predictor
from service.monitoring.metrics import Metrics
from service.runtime.pipeline import Pipeline
from service.settings import Settings


def create_app(predictor: Predictor, settings: Settings, owns_loop: bool = False) -> FastAPI:
    """The app's `state` holds its `pipeline` and `metrics`, for whoever changes the model."""
    metrics = Metrics(settings.max_sources)
    metrics.answers.serving(predictor)
    pipeline = Pipeline(predictor, settings, metrics.traffic, may_block=owns_loop)
    keeper = Keeper(settings, metrics.traffic.capture_ended)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with closing(keeper):
            async with pipeline.running():
                yield

    app = FastAPI(
        title="Demur",
        summary="Image classification that says when not to trust it.",
        description="Clients must tolerate new fields, reasons and error codes.",
        version=version("demur"),
        lifespan=lifespan,
        exception_handlers=HANDLERS,
        redoc_url=None,
    )
    app.state.pipeline, app.state.metrics = pipeline, metrics
    answering = Answering(pipeline, metrics, keeper, settings)
    app.include_router(prediction_routes(answering))
    app.include_router(operation_routes(pipeline, metrics))
    app.include_router(open_inference_routes(pipeline, answering, settings))
    app.include_router(page_routes(pipeline, settings))

    # The last one added is the first that a request meets.
    app.add_middleware(Shortcut, answering)
    app.add_middleware(Shedding, pipeline)
    app.add_middleware(StartOnDemand, pipeline)
    if settings.api_key:
        app.add_middleware(RequireKey, settings.api_key.get_secret_value())
        document_key(app.openapi())
    app.add_middleware(Reporting, metrics.traffic)
    return app
