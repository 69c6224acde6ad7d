"""The routes that answer images."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from service.api.problems import documented, to_problem
from service.api.schemas import Answer, BatchAnswer, Failure
from service.api.uploads import Upload, read_image, read_images
from service.core.errors import DemurError, InputError
from service.monitoring.answers import AnswerMetrics
from service.runtime.pipeline import Pipeline
from service.settings import Settings

TopK = Annotated[int | None, Query(ge=1, description="Keep only the k most probable classes.")]
Members = Annotated[bool, Query(description="Add each member's probabilities.")]

_FILE = {"type": "string", "format": "binary"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}


def prediction_routes(pipeline: Pipeline, metrics: AnswerMetrics, settings: Settings) -> APIRouter:
    router = APIRouter(tags=["predictions"], responses=documented(400, 413, 415, 422, 500))

    async def answer(image: bytes, top_k: int | None, members: bool) -> Answer:
        prediction = await pipeline.predict(image)
        metrics.answered(prediction)
        return Answer.of(prediction, pipeline.predictor, top_k, members)

    async def attempt(upload: Upload, top_k: int | None, members: bool) -> Answer | Failure:
        if isinstance(upload, InputError):
            return Failure(error=to_problem(upload))
        try:
            return await answer(upload, top_k, members)
        except DemurError as error:
            return Failure(error=to_problem(error))

    @router.post("/predict", openapi_extra=_request_body("image", _FILE, _BASE64))
    async def predict(request: Request, top_k: TopK = None, members: Members = False) -> Answer:
        """Classify one image: the raw body, a multipart file, or base64 in JSON."""
        return await answer(await read_image(request, settings.max_body_bytes), top_k, members)

    @router.post(
        "/predict/batch", openapi_extra=_request_body("images", _array(_FILE), _array(_BASE64))
    )
    async def predict_batch(
        request: Request, top_k: TopK = None, members: Members = False
    ) -> BatchAnswer:
        """Classify several images. A bad one gets an error in its place."""
        uploads = await read_images(request, settings.max_body_bytes, settings.max_images)
        attempts = (attempt(upload, top_k, members) for upload in uploads)
        return BatchAnswer(results=await asyncio.gather(*attempts))

    return router


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": 1}


def _request_body(key: str, in_form: dict[str, Any], in_json: dict[str, Any]) -> dict[str, Any]:
    """The handlers read their own bodies, so OpenAPI has to be told."""

    def holding(value: dict[str, Any]) -> dict[str, Any]:
        return {"schema": {"type": "object", "properties": {key: value}, "required": [key]}}

    content = {
        "multipart/form-data": holding(in_form),
        "application/json": holding(in_json),
        "application/octet-stream": {"schema": _FILE},
    }
    return {"requestBody": {"required": True, "content": content}}
