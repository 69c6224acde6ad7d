"""The one place where errors become HTTP statuses, as RFC 9457 problem objects."""

import errno
import logging
import math
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from demur.errors import (
    ConflictError,
    InferenceError,
    InputError,
    InputProblem,
    ShedReason,
    UnavailableError,
)
from demur.service.monitoring.metrics import TrafficMetrics

MEDIA_TYPE = "application/problem+json"

logger = logging.getLogger(__name__)

_STATUS: dict[InputProblem, int] = {
    "malformed_request": 400,
    "missing_image": 400,
    "upload_timeout": 408,
    "body_too_large": 413,
    "json_too_complex": 413,
    "too_many_images": 413,
    "too_many_pixels": 413,
    "unsupported_image": 415,
    "damaged_image": 422,
}
_SHED_CODE: dict[ShedReason, str] = {
    "wait": "overloaded",
    "memory": "overloaded",
    "deadline": "deadline_exceeded",
    "fault": "service_unavailable",
}

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Python and onnxruntime have no class of their own for these.
_EXHAUSTED_IN_WORDS = re.compile("can't start new thread|bad_alloc|Failed to allocate memory")


class UnsupportedEncodingError(Exception):
    """The body is compressed in a way that the service cannot undo."""


class Problem(BaseModel):
    type: str = Field(
        "about:blank",
        description="The problem type of RFC 9457. It is always `about:blank`, so read `code`.",
    )
    title: str = Field(description="The standard phrase for `status`, such as `Bad Request`.")
    status: int = Field(description="The HTTP status code of the error, such as 400.")
    code: str = Field(description="Stable: branch on this, not on `detail`.")
    detail: str = Field(description="What went wrong, in words for a person.")


def report(error: Exception, metrics: TrafficMetrics, key: str) -> Problem:
    """What the client is told. The operator is told too, of what is not the client's fault."""
    problem = to_problem(error)
    if isinstance(error, UnavailableError):
        metrics.shed(error.reason, key)
    elif _is_exhaustion(error):
        metrics.shed("fault", key)
        logger.error("A request found this worker out of resources: %r", error)
    elif isinstance(error, InferenceError):
        logger.error("%s", error)
    elif problem.status == HTTPStatus.INTERNAL_SERVER_ERROR:
        logger.error("A request failed unexpectedly.", exc_info=error)
    _drop_frames(error)
    return problem


def problem_response(problem: Problem, error: Exception, path: str) -> Response:
    if path == "/v2" or path.startswith("/v2/"):  # KServe's protocol prescribes its own shape.
        body = {"error": problem.detail, "code": problem.code}
        return JSONResponse(body, problem.status, _headers(error))
    return Response(problem.model_dump_json(), problem.status, _headers(error), MEDIA_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Problem responses, for a route's OpenAPI entry."""
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    return {code: {"description": HTTPStatus(code).phrase, "content": content} for code in statuses}


def _is_exhaustion(error: Exception) -> bool:
    match error:
        case MemoryError():
            return True
        case OSError():
            return error.errno in _EXHAUSTED
        case RuntimeError() | InferenceError():
            return bool(_EXHAUSTED_IN_WORDS.search(str(error)))
    return False


def to_problem(error: Exception) -> Problem:
    if _is_exhaustion(error):  # Its own words may hold a path.
        detail = "The service is short of memory or of open files. Try again shortly."
        return _problem(503, _SHED_CODE["fault"], detail)
    match error:
        case InputError():
            return _problem(_STATUS[error.code], error.code, str(error))
        case UnavailableError():
            return _problem(503, _SHED_CODE[error.reason], str(error))
        case ConflictError():
            return _problem(409, "conflict", str(error))
        case UnsupportedEncodingError():
            return _problem(415, "unsupported_encoding", str(error))
        case RequestValidationError():
            first = error.errors()[0]
            return _problem(422, "invalid_parameter", f"{first['loc'][-1]}: {first['msg']}.")
        case HTTPException():
            return _problem(
                error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail
            )
        case InferenceError():
            return _problem(500, error.code, str(error))
    return _problem(500, "internal_error", "The service failed; its log has the cause.")


def _problem(status: int, code: str, detail: str) -> Problem:
    return Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)


def _headers(error: Exception) -> Mapping[str, str] | None:
    match error:
        case UnavailableError():
            return {"retry-after": str(math.ceil(error.retry_after))}
        case InputError(code="upload_timeout"):
            return {"connection": "close"}
        case UnsupportedEncodingError():
            return {"accept-encoding": "gzip, deflate"}
        case HTTPException():
            return error.headers
    return {"retry-after": "1"} if _is_exhaustion(error) else None


def _drop_frames(error: BaseException | None) -> None:
    """A traceback's frames hold the upload, in cycles that only a full collection would free."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


async def _pass_on(request: Request, error: Exception) -> Response:
    raise error


# FastAPI would answer these in its own format, before `RequestLogging` sees them.
HANDLERS: dict[Any, Any] = dict.fromkeys([RequestValidationError, HTTPException], _pass_on)
