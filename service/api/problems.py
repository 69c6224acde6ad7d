"""The one place where errors become HTTP statuses, as RFC 9457 problem objects."""

import logging
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from service.core.errors import DemurError, InferenceError, InputError, InputProblem

MEDIA_TYPE = "application/problem+json"
CLIENT_CLOSED = 499  # nginx's convention. Only the metrics see it.

logger = logging.getLogger(__name__)

_STATUS: dict[InputProblem, int] = {
    "malformed_request": 400,
    "missing_image": 400,
    "body_too_large": 413,
    "too_many_images": 413,
    "too_many_pixels": 413,
    "unsupported_image": 415,
    "damaged_image": 422,
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="Stable: branch on this, not on `detail`.")
    detail: str


def to_problem(error: BaseException) -> Problem:
    match error:
        case InputError():
            return _problem(_STATUS[error.code], error.code, str(error))
        case RequestValidationError():
            first = error.errors()[0]
            return _problem(422, "invalid_parameter", f"{first['loc'][-1]}: {first['msg']}.")
        case HTTPException():
            return _problem(
                error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail
            )
        case InferenceError():
            logger.error("%s", error)
            return _problem(500, "inference_failed", str(error))
    return _problem(500, "internal_error", "The service failed; its log has the cause.")


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Problem responses, for a route's OpenAPI entry."""
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    return {code: {"description": HTTPStatus(code).phrase, "content": content} for code in statuses}


def _problem(status: int, code: str, detail: str) -> Problem:
    return Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_CLOSED)
    problem = to_problem(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(problem.model_dump_json(), problem.status, headers, MEDIA_TYPE)


HANDLERS: dict[Any, Any] = dict.fromkeys(
    [DemurError, RequestValidationError, HTTPException, ClientDisconnect, Exception], _respond
)
