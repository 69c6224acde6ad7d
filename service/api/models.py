"""The models that one worker serves: loading them, changing over, and finding a request's own."""

import logging
import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

from fastapi import Depends, HTTPException, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.bundle.folder import Bundle
from demur.data.served import ServedBundle
from demur.decisions.record import Model
from demur.errors import BundleError, DemurError
from demur.inference.devices import available_cores, device_for
from demur.inference.predictor import Predictor
from demur.promises.live import Live
from demur.service.monitoring.metrics import Metrics
from demur.service.repository import Failures, Reloads, bare
from demur.service.review.capture import CaptureSampler
from demur.service.runtime.batcher import run_probe
from demur.service.runtime.pipeline import Pipeline
from demur.service.settings import Settings

if TYPE_CHECKING:
    from demur.service.review.upkeep import Review

ALIAS = "demur"  # Of the model of `--model`, whatever its name, so that a reload breaks no client.

_NAME, _MODEL = "demur.name", "demur.model"  # Keys of a request's scope.
# What is about the whole service, or names a model itself, does not stand under a model's name.
_NAMED = re.compile(r"(/v2)?/models/([^/]+)(/(?!(?:v2|models|docs|openapi.json)\b).*)?", re.DOTALL)

logger = logging.getLogger(__name__)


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
        raise BundleError(f"{bundle.manifest.name!r} cannot be served: {error!r}.") from error


def load_each(
    bundles: Iterable[tuple[str, Bundle]], settings: Settings, serving: Mapping[str, Predictor] = {}
) -> tuple[dict[str, Predictor], Failures]:
    """By key: those that load, and why the others do not."""
    predictors: dict[str, Predictor] = {}
    failures: Failures = {}
    for key, bundle in bundles:
        try:
            predictors[key] = load(bundle, settings, serving.get(key))
        except DemurError as error:
            failures[key] = bare(error)
    return predictors, failures


class ServedModel:
    """What lasts from one of a model's bundles to the next."""

    def __init__(
        self, key: str, predictor: Predictor, settings: Settings, metrics: Metrics
    ) -> None:
        self.key, self.predictor = key, predictor
        self.answers = metrics.answers(key)
        self.review: Review | None = None
        if settings.review_key:
            from demur.service.review import upkeep  # No other service pays for its database.

            weak = weakref.proxy(self)  # A cycle would keep a dropped model in memory.
            self.review = upkeep.Review(
                settings, key, lambda: weak.predictor, lambda: weak.sampler.audit_fails
            )
        register = self.review.keeper.register if self.review else None
        observe = partial(metrics.traffic.capture_ended, key)
        self.sampler: CaptureSampler = CaptureSampler(settings, observe, register=register, key=key)
        self._recorded = predictor, Model.of(predictor, key)

    @property
    def name(self) -> str:
        return self.key or self.predictor.manifest.name

    def live(self) -> Live | None:
        return self.review.live() if self.review else None

    def in_record(self, predictor: Predictor) -> Model:
        if self._recorded[0] is not predictor:
            self._recorded = predictor, Model.of(predictor, self.key)
        return self._recorded[1]

    def close(self) -> None:
        self.sampler.flush()
        if self.review:
            self.review.stop()


class Staged(NamedTuple):
    model: ServedModel
    predictor: Predictor
    seconds_per_image: float


class Models:
    def __init__(self, settings: Settings, pipeline: Pipeline, metrics: Metrics) -> None:
        self.served: dict[str, ServedModel] = {}  # By key. It is replaced, and never changed.
        self.reloads: Reloads = {}
        self._started_in: int | None = None  # The process in which every review runs.
        self._settings, self._pipeline, self._metrics = settings, pipeline, metrics

    def predictors(self) -> dict[str, Predictor]:
        return {key: model.predictor for key, model in self.served.items()}

    def stage(self, key: str, predictor: Predictor) -> Staged:
        """All that takes time, so that `switch` takes none."""
        model = self.served.get(key) or ServedModel(key, predictor, self._settings, self._metrics)
        if key and self._settings.capture:
            ServedBundle.of(key, predictor).save_if_new(self._settings.capture / key)
        return Staged(model, predictor, run_probe(predictor, tries=2))

    def switch(self, staged: Mapping[str, Staged], keys: Iterable[str]) -> None:
        """Afterwards it serves just the models with these keys."""
        for key, (model, predictor, seconds_per_image) in staged.items():
            model.predictor = predictor
            model.in_record(predictor)  # Which lets go of the bundle before.
            model.answers.serving(predictor)
            self._pipeline.expect(key, predictor, seconds_per_image)
            logger.info(
                "Serving %r on %s%s", predictor.id, predictor.device, f" as {key!r}" * bool(key)
            )
            for sentence in predictor.certificate.caveats:
                logger.warning("%s", sentence)
        every = self.served | {key: each.model for key, each in staged.items()}
        self.served = {key: every.pop(key) for key in sorted(keys)}
        if self._started_in:
            self._start_reviews()
        for key, dropped in every.items():
            logger.info("No longer serving %r", key)
            self._metrics.drop(key)
            threading.Thread(target=dropped.close, name="demur-dropping").start()

    def start(self) -> None:
        self._pipeline.start()
        if self._started_in != os.getpid():  # A fork takes no thread along.
            self._started_in = os.getpid()
            self._start_reviews()

    def _start_reviews(self) -> None:
        for model in self.served.values():
            if model.review:
                model.review.start()

    def close(self) -> None:
        """Together, since each may wait for the same stalled store."""
        self._started_in = None
        closing = [threading.Thread(target=model.close) for model in self.served.values()]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()

    def named(self, name: str | None) -> ServedModel | None:
        if sole := self.served.get(""):
            return sole if name in (None, ALIAS, sole.name) else None
        return None if name is None else self.served.get(name)


class StartOnDemand:
    """Nobody runs the lifespan of a mounted app, so its first request starts its work."""

    def __init__(self, app: ASGIApp, models: Models) -> None:
        self._app = app
        self._models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self._models.start()
        await self._app(scope, receive, send)


class SelectModel:
    """Gives each request its model. Under `/models/NAME`, the routes are those of a lone model.

    It refuses none, since only a client that has shown its key may learn which names there are.
    """

    def __init__(self, app: ASGIApp, models: Models) -> None:
        self._app = app
        self._models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            name = None
            if "/models/" in scope["path"] and (found := _NAMED.fullmatch(route_path(scope))):
                is_v2, name, rest = found.groups()
                if not is_v2:
                    prefix = scope["path"].removesuffix(rest or "")
                    scope = {**scope, "root_path": prefix, "path": prefix + (rest or "/model")}
            scope[_NAME], scope[_MODEL] = name, self._models.named(name)
        await self._app(scope, receive, send)


def route_path(scope: Scope) -> str:
    """The path as the router sees it, without the prefix of a mount, a proxy or a model."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    if path.startswith(f"{prefix}/"):
        return path.removeprefix(prefix)
    return "/" if path == prefix else path  # The router redirects a bare prefix to the page.


def selected(scope: Scope) -> ServedModel | None:
    model: ServedModel | None = scope.get(_MODEL)
    return model


def model_of(scope: Scope) -> ServedModel:
    if model := selected(scope):
        return model
    if (name := scope[_NAME]) is None:
        raise HTTPException(
            404, "Name a model, as in /models/NAME/predict. GET /models lists them."
        )
    raise HTTPException(404, f"There is no model {name[:100]!r}. GET /models lists them.")


async def _model_of_request(request: Request) -> ServedModel:
    return model_of(request.scope)


Served = Annotated[ServedModel, Depends(_model_of_request)]
