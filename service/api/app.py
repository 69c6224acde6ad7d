"""Assembles the FastAPI application around the models."""

import hashlib
import os
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.telemetry import TelemetryConfig

from demur.inference.predictor import Predictor
from demur.options import from_keywords
from demur.service.api.docs import docs_routes, document_named_routes
from demur.service.api.errors import HANDLERS
from demur.service.api.kserve import open_inference_routes
from demur.service.api.kserve_tensors import JSON_LENGTH
from demur.service.api.middleware import (
    FastPath,
    LoadShedding,
    RequestLogging,
    RequireKey,
    RouteTable,
    document_key,
)
from demur.service.api.models import Models, SelectModel, StartOnDemand, load_each
from demur.service.api.operations import operation_routes
from demur.service.api.playground import page_routes
from demur.service.api.recording import RecordRefusals
from demur.service.api.routes import PredictHandler, prediction_routes
from demur.service.monitoring.metrics import Metrics
from demur.service.monitoring.sharing import SharedFiles
from demur.service.repository import (
    Change,
    Repository,
    model_folders,
    refuse_if_none_serves,
)
from demur.service.review.capture import check_capture_folder
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.recorder import Recorder
from demur.service.settings import Settings

_mounts = Counter[str]()
# Or FastAPI would look for OpenTelemetry's providers at every request.
_NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}


def create_app(
    predictors: Mapping[str, Predictor],
    settings: Settings,
    shared: SharedFiles | None = None,
    owns_loop: bool = False,
) -> FastAPI:
    """`predictors` are by key. The app's `state` holds its parts, for whoever serves it."""
    metrics = Metrics(settings.max_sources, shared)
    pipeline = Pipeline(settings, metrics.traffic, may_block=owns_loop)
    recorder = Recorder(settings.record) if settings.record else None
    models = Models(settings, pipeline, metrics)
    models.switch({key: models.stage(key, each) for key, each in predictors.items()}, predictors)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            async with pipeline.running():
                models.start()
                yield
        finally:
            models.close()
            if recorder:
                recorder.close()

    app = FastAPI(
        title="Demur",
        summary="Image classification that says when not to trust it.",
        description="Clients must tolerate new fields, reasons and error codes.",
        version=version("demur"),
        lifespan=lifespan,
        exception_handlers=HANDLERS,
        docs_url=None,
        redoc_url=None,
        telemetry=_NO_TELEMETRY if owns_loop and not _has_opentelemetry() else None,
    )
    app.state.pipeline, app.state.metrics, app.state.models = pipeline, metrics, models
    predicting = PredictHandler(pipeline, metrics.traffic, recorder, settings)
    routers = [
        prediction_routes(predicting),
        operation_routes(models, pipeline, metrics, recorder),
        open_inference_routes(models, pipeline, predicting, recorder, settings),
        page_routes(models, pipeline, settings),
        docs_routes(),
    ]
    if settings.review_key:
        from demur.service.api.review import review_routes

        routers += review_routes(models, pipeline, settings)
    for router in routers:
        app.include_router(router)
    routes = app.state.routes = RouteTable(routers)

    # The last one added is the first that a request meets.
    app.add_middleware(FastPath, routes)
    app.add_middleware(LoadShedding, routes, pipeline)
    app.add_middleware(StartOnDemand, models)
    if recorder:
        app.add_middleware(RecordRefusals, routes, recorder)
    if settings.api_key:
        app.add_middleware(RequireKey, routes, settings.api_key.get_secret_value())
        document_key(app.openapi(), routes)
    if settings.models:
        document_named_routes(app.openapi())
    app.add_middleware(RequestLogging, routes, metrics.traffic)
    app.add_middleware(SelectModel, models)
    if settings.cors_origins:  # A preflight has no key, and a script must be able to read an error.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID", JSON_LENGTH],
        )
    return app


def _has_opentelemetry() -> bool:
    return any(name.startswith("OTEL_") for name in os.environ)


def standalone_settings(keywords: Mapping[str, object]) -> Settings:
    """The supervisor's variables are not read. Kubernetes may set `DEMUR_PORT` to a URL."""
    unused = {name: Settings.model_fields[name].default for name in ("host", "port", "workers")}
    return from_keywords(Settings, {**unused, **keywords})


def mounted_app(settings: Settings) -> FastAPI:
    """In a host whose workers may share a folder of metrics, with each other and with other apps.

    Every worker mounts the same apps in the same order, which tells two of one model apart.
    """
    if not (folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
        return standalone_app(settings)
    model = hashlib.sha256(bytes((settings.models or settings.model).absolute())).hexdigest()[:16]
    _mounts[model] += 1
    return standalone_app(settings, SharedFiles(Path(folder), f"demur-{model}-{_mounts[model]}-"))


def standalone_app(settings: Settings, shared: SharedFiles | None = None) -> FastAPI:
    """Checked and warm. It leaves logging and signals alone, and its lifespan need not be run."""
    check_capture_folder(settings, model_folders(settings))
    repository, change = Repository(settings), Change()
    predictors, failures = load_each(repository.scan(change), settings)
    change.failures |= failures
    refuse_if_none_serves(change.failures, predictors)
    repository.commit(change)
    app = create_app(predictors, settings, shared)
    app.state.models.reloads = repository.reloads
    return app
