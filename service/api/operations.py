"""The routes about the service itself: its models, the probes and `/metrics`."""

from typing import Self

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from demur.images.decoding import DecodeRule
from demur.inference.devices import Device
from demur.promises.live import Live
from demur.promises.rates import Promises
from demur.promises.terms import Method, scope
from demur.service.api.errors import documented
from demur.service.api.middleware import Traits
from demur.service.api.models import Models, Served, ServedModel
from demur.service.monitoring.metrics import Metrics
from demur.service.repository import Reload
from demur.service.review.live import LiveGauges
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.recorder import Recorder


class ModelInfo(BaseModel):
    name: str = Field(description="As in `/models/NAME`.")
    model: str = Field(
        description="The id that its answers carry: the bundle's name, `@`, and a hash of the "
        "graph and thresholds in force."
    )
    device: Device = Field(description="Where the model runs: `cuda` is an NVIDIA GPU.")
    classes: list[str] = Field(
        description="The names of the classes, in the order of an answer's `index`."
    )
    input: DecodeRule = Field(description="How an image is cropped and resized for the model.")
    members: list[str] = Field(
        description="The names of the ensemble's members, whose probabilities are averaged."
    )
    promises: Promises = Field(
        description="The rates in force, each with its threshold and whether it is certified."
    )
    calibration_images: int = Field(
        description="How many familiar images set the threshold of `ood`. In inspection, only the "
        "good parts count."
    )
    method: Method = Field(description="How the calibration images were held out.")
    scope: str = Field(description="When the promises hold.")
    caveats: list[str] = Field(description="What weakens them for this bundle.")
    live: Live | None = Field(
        None,
        description="What reviewers' labels say of the promises. Only with `--review-key`.",
        exclude_if=lambda value: value is None,
    )
    reloads: list[Reload] = Field(
        description="What became of its last few bundles, the latest last."
    )

    @classmethod
    def of(cls, served: ServedModel, models: Models) -> Self:
        predictor, manifest = served.predictor, served.predictor.manifest
        return cls(
            name=served.name,
            reloads=models.reloads.get(served.key, []),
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
            live=served.live(),
        )


class Status(BaseModel):
    status: str = "ok"


class ListedModel(BaseModel):
    name: str = Field(description="The name of the model, as in `/models/NAME`.")
    model: str | None = Field(description="The id of its bundle, or null if it is not served.")
    reloads: list[Reload] = Field(
        description="What became of its last few bundles, the latest last."
    )


class ModelList(BaseModel):
    models: list[ListedModel] = Field(
        description="Also those that failed to load, or were dropped."
    )

    @classmethod
    def of(cls, models: Models) -> Self:
        served, reloads = models.served, models.reloads
        return cls(
            models=[
                ListedModel(
                    name=served[key].name if key in served else key,
                    model=served[key].predictor.id if key in served else None,
                    reloads=reloads.get(key, []),
                )
                for key in sorted(served.keys() | reloads.keys())
            ]
        )


async def check_ready(pipeline: Pipeline, recorder: Recorder | None = None) -> None:
    if fault := pipeline.fault:
        raise HTTPException(503, fault)
    if recorder and not await recorder.is_ready():
        raise HTTPException(503, "The record of decisions cannot be written.")


def operation_routes(
    models: Models, pipeline: Pipeline, metrics: Metrics, recorder: Recorder | None
) -> APIRouter:
    router = APIRouter(tags=["operations"])
    metrics.further_gauges = lambda: {
        key: LiveGauges(live).collect()
        for key, each in models.served.items()
        if (live := each.live())
    }

    @router.get("/model", responses=documented(404))
    async def model(served: Served) -> ModelInfo:
        """The classes, the input, the promises with their thresholds, and the device in use."""
        return ModelInfo.of(served, models)

    @router.get("/models")
    async def list_models() -> ModelList:
        """Each model's name, id and last reloads. Its routes are under `/models/NAME`."""
        return ModelList.of(models)

    @router.head("/healthz", include_in_schema=False)
    @router.get("/healthz", summary="Liveness", responses=documented(503))
    @Traits(public=True, polled=True)
    async def probe() -> Status:
        """200 once the models are checked and warm, and 503 during a fault. Overload is none."""
        await check_ready(pipeline)
        return Status()

    @router.head("/readyz", include_in_schema=False)
    @router.get("/readyz", summary="Readiness", name="probe", responses=documented(503))
    @Traits(public=True, polled=True)
    async def readiness() -> Status:
        """As `/healthz`, but also 503 while the record cannot be written."""
        await check_ready(pipeline, recorder)
        return Status()

    @router.get("/metrics", response_class=PlainTextResponse)
    @Traits(polled=True)
    def prometheus_metrics() -> Response:
        """Prometheus metrics, summed over all workers."""
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
