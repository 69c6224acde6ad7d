"""The routes that answer images."""

from typing import Any

from fastapi import APIRouter, Request

from service.api.answering import Answering, Detail, Members, Source, TopK
from service.api.problems import documented
from service.api.schemas import BatchAnswer
from service.core.answers import Answer

_FILE = {"type": "string", "format": "binary"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}


def prediction_routes(answering: Answering) -> APIRouter:
    router = APIRouter(
        tags=["predictions"], responses=documented(400, 408, 413, 415, 422, 500, 503)
    )

    @router.post("/predict", openapi_extra=_request_body("image", _FILE, _BASE64))
    async def predict(
        request: Request, top_k: TopK = None, members: Members = False, source: Source = None
    ) -> Answer:
        """Classify one image: the raw body, a multipart file, or base64 in JSON."""
        return await answering.one(request, Detail(top_k, members, source))

    @router.post(
        "/predict/batch", openapi_extra=_request_body("images", _array(_FILE), _array(_BASE64))
    )
    async def predict_batch(
        request: Request, top_k: TopK = None, members: Members = False, source: Source = None
    ) -> BatchAnswer:
        """Classify several images. A bad one gets an error in its place."""
        return await answering.batch(request, Detail(top_k, members, source))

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
