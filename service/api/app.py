"""Loads a model, and assembles the FastAPI application around it."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.telemetry import TelemetryConfig

from demur.bundle.folder import Bundle, read_bundle
from demur.errors import BundleError, DemurError
from demur.inference.devices import available_cores, device_for
from demur.inference.predictor import Predictor
from demur.options import from_keywords
from demur.service.api.docs import docs_routes
from demur.service.api.errors import HANDLERS
from demur.service.api.kserve import open_inference_routes
from demur.service.api.kserve_tensors import JSON_LENGTH
from demur.service.api.middleware import (
    FastPath,
    LoadShedding,
    RequestLogging,
    RequireKey,
    RouteTable,
    StartOnDemand,
    document_key,
)
from demur.service.api.playground import page_routes
from demur.service.api.routes import PredictHandler, operation_routes, prediction_routes
from demur.service.monitoring.metrics import Metrics
from demur.service.monitoring.sharing import SharedFiles
from demur.service.review.capture import CaptureSampler, check_capture_folder
from demur.service.runtime.pipeline import Pipeline
from demur.service.settings import Settings

if TYPE_CHECKING:
    from demur.service.review.upkeep import Review

logger = logging.getLogger(__name__)

_mounts = Counter[str]()
# Or FastAPI would look for OpenTelemetry's providers at every request.
_NO_TELEMETRY: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}


def create_app(
    predictor: Predictor,
    settings: Settings,
    shared: SharedFiles | None = None,
    owns_loop: bool = False,
) -> FastAPI:
    """The app's `state` holds its `pipeline`, `metrics` and `routes`, for whoever serves it."""
    metrics = Metrics(settings.max_sources, shared)
    metrics.answers.serving(predictor)
    pipeline = Pipeline(predictor, settings, metrics.traffic, may_block=owns_loop)
    review = _review(settings, pipeline)
    sampler = CaptureSampler(
        settings, metrics.traffic.capture_ended, register=review.keeper.register if review else None
    )

    def start() -> None:
        pipeline.start()
        if review:
            review.start()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            async with pipeline.running():
                start()
                yield
        finally:
            sampler.flush()
            if review:
                review.stop()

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
    app.state.pipeline, app.state.metrics, app.state.review = pipeline, metrics, review
    predicting = PredictHandler(pipeline, metrics, sampler, settings)
    routers = [
        prediction_routes(predicting),
        operation_routes(pipeline, metrics, review.live if review else lambda: None),
        open_inference_routes(pipeline, predicting, settings),
        page_routes(pipeline, settings),
        docs_routes(),
    ]
    if review:
        from demur.service.api.review import review_routes

        routers += review_routes(review, pipeline, settings)
    for router in routers:
        app.include_router(router)
    routes = app.state.routes = RouteTable(routers)

    # The last one added is the first that a request meets.
    app.add_middleware(FastPath, routes)
    app.add_middleware(LoadShedding, routes, pipeline)
    app.add_middleware(StartOnDemand, start)
    if settings.api_key:
        app.add_middleware(RequireKey, routes, settings.api_key.get_secret_value())
        document_key(app.openapi(), routes)
    app.add_middleware(RequestLogging, routes, metrics.traffic)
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


def _review(settings: Settings, pipeline: Pipeline) -> "Review | None":
    if not settings.review_key:
        return None
    from demur.service.review.upkeep import Review  # No other service pays for its database.

    return Review(settings, lambda: pipeline.predictor)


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
    model = hashlib.sha256(bytes(settings.model.absolute())).hexdigest()[:16]
    _mounts[model] += 1
    return standalone_app(settings, SharedFiles(Path(folder), f"demur-{model}-{_mounts[model]}-"))


def standalone_app(settings: Settings, shared: SharedFiles | None = None) -> FastAPI:
    """Checked and warm. It leaves logging and signals alone, and its lifespan need not be run."""
    check_capture_folder(settings)
    predictor = load(read_bundle(settings.model), settings)
    log_model(predictor)
    return create_app(predictor, settings, shared)


def load(bundle: Bundle, settings: Settings, replacing: Predictor | None = None) -> Predictor:
    """Checked and warm. Any failure is a `DemurError`, so that none can end a serving worker."""
    threads = settings.threads or max(1, available_cores() // (settings.workers or 1))
    device = device_for(settings.device, bundle.manifest.precision)
    if device == "auto" and replacing and replacing.device == "cuda":
        device = "cuda"  # A GPU with no room for both models must fail the reload, not lose it.
    try:
        return Predictor(bundle, settings, device, threads, parallel_batches=threads)
    except DemurError:
        raise
    except Exception as error:
        raise BundleError(f"{settings.model} cannot be served: {error!r}.") from error


def log_model(predictor: Predictor) -> None:
    logger.info("Serving %r on %s", predictor.id, predictor.device)
    for sentence in predictor.certificate.caveats:
        logger.warning("%s", sentence)
