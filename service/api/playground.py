"""The page at `/`, on which a person tries the model. Its files are in `static/`.

Its images wait their turn like any other, but are not traffic. People come to make the model doubt:
counted, that would read as drift, and fill the audit sample with images that no camera took.
"""

import base64
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request, Response
from PIL import Image
from pydantic import BaseModel

from demur.images.decoding import to_image, to_png
from demur.inference.answers import Answer
from demur.inference.predictor import Prediction, Predictor
from demur.service.api.middleware import Traits
from demur.service.api.models import Models, Served, ServedModel
from demur.service.api.operations import ModelInfo
from demur.service.api.requests import RequestReader, UploadParser
from demur.service.runtime.admission import Limits
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.tensors import Pixels

_SHOWN_CLASSES = 5
_BINS = 48

Degrees = Annotated[float, Query(ge=-180, le=180)]
Deviation = Annotated[float, Query(ge=0, le=1)]

ASSETS = Path(__file__).with_name("static")
# Not from `mimetypes`, which on some systems calls a script plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@dataclass(frozen=True)
class Distortion:
    rotation: float  # Degrees, clockwise.
    noise: float  # A standard deviation, on the scale from black at 0 to white at 1.

    def apply(self, pixels: Pixels, background: str) -> Pixels:
        """(height, width, channels) → the same. The noise has one pattern, so a slider glides."""
        turned = to_image(pixels).rotate(
            -self.rotation, Image.Resampling.BILINEAR, fillcolor=background
        )
        grain = np.random.default_rng(0).normal(0, 255 * self.noise, pixels.shape)
        noisy = np.asarray(turned).reshape(pixels.shape) + grain
        return np.asarray(noisy.round().clip(0, 255), np.uint8)


class Overview(BaseModel):
    """The model, and a histogram of its calibration images' OOD scores."""

    info: ModelInfo
    counts: list[int]  # In equal steps from 0 to `highest_score`.
    highest_score: float
    caveats: list[str]  # The bundle's own, and each promise that is not certified.

    @classmethod
    def of(cls, served: ServedModel, models: Models) -> Self:
        predictor = served.predictor
        scores = predictor.familiar.ood_score
        highest = 2 * max(1, predictor.promises.ood_rate.threshold)
        counts, _ = np.histogram(scores.clip(0, highest), _BINS, (0, highest))
        return cls(
            info=ModelInfo.of(served, models),
            counts=counts.tolist(),
            highest_score=highest,
            caveats=predictor.certificate.caveats,
        )


class Inspection(BaseModel):
    answer: Answer
    spread: list[list[float]]  # For each class in the answer, what each member gives it.
    seen: str  # The model's very input, as the data URL of a PNG.

    @classmethod
    def of(cls, prediction: Prediction, predictor: Predictor, png: bytes) -> Self:
        answer = Answer.of(prediction, predictor, _SHOWN_CLASSES, members=False)
        shown = [entry.index for entry in answer.probabilities or ()]
        return cls(
            answer=answer,
            spread=prediction.member_probabilities.T[shown].tolist(),
            seen=f"data:image/png;base64,{base64.b64encode(png).decode()}",
        )


class InspectHandler:
    def __init__(self, pipeline: Pipeline, limits: Limits) -> None:
        self._pipeline = pipeline
        self._reader = RequestReader(pipeline, limits)
        self._uploads = UploadParser(limits)
        self._thread = ThreadPool("page", 1)

    async def one(
        self, request: Request, distortion: Distortion, cropped: bool, explain: bool
    ) -> Inspection:
        """A `cropped` image is an earlier `seen`, which spares a slider the upload of a photo."""
        async with self._reader.admit(request) as admitted:
            if explain:
                admitted.reservation.expect_explanations(for_batch=False)
            image = await self._uploads.image(admitted.take_body(), request.headers)
            predictor = (job := admitted.job()).predictor
            rule = predictor.manifest.decode.whole if cropped else predictor.manifest.decode
            pixels = await self._pipeline.decoder.decode(image, rule, key=job.key)
            pixels = await self._thread.run(partial(distortion.apply, pixels, rule.background))
            _, prediction = await self._pipeline.predict(job, pixels)
            png = await self._thread.run(partial(to_png, pixels))
            inspection = Inspection.of(prediction, predictor, png)
            if explain:
                answer = inspection.answer
                answer.explanation = await self._pipeline.explain(predictor, pixels, answer)
            return inspection


def page_routes(models: Models, pipeline: Pipeline, limits: Limits) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    handler = InspectHandler(pipeline, limits)
    files = {
        path.name: (path.read_bytes(), media_type)
        for suffix, media_type in _MEDIA_TYPES.items()
        for path in ASSETS.glob(f"*{suffix}")
    }

    # The files tell nothing of the model, and the page asks for the key itself.
    @router.api_route("/", methods=["GET", "HEAD"])
    @Traits(public=True)
    async def page() -> Response:
        """A page on which to try the model."""
        return await asset("index.html")

    @router.get("/page/assets/{name}")
    @Traits(public=True)
    async def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    @router.get("/page/overview")
    async def overview(served: Served) -> Overview:
        return Overview.of(served, models)

    @router.get("/page/models")
    async def names() -> list[str]:
        """For the chooser, which `--model` does not need."""
        return list(filter(None, models.served))

    @router.post("/page/inspect")
    @Traits(takes_images=True)
    async def inspect(
        request: Request,
        rotation: Degrees = 0,
        noise: Deviation = 0,
        cropped: bool = False,
        explain: bool = False,
    ) -> Inspection:
        return await handler.one(request, Distortion(rotation, noise), cropped, explain)

    return router
