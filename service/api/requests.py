"""Reads a request that carries images: its admission, and its three forms."""

import asyncio
import base64
import io
import json
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple, Self

from fastapi import Request
from pydantic import AfterValidator, Field
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from demur.errors import InputError
from demur.images.files import printable
from demur.service.api.compression import Inflater, is_deflated
from demur.service.api.models import model_of
from demur.service.api.timeouts import RequestTimer
from demur.service.runtime.admission import Admission, Limits, Reservation
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.scheduling import Job

Upload = bytes | InputError  # In a batch, a bad image keeps its place.
# A camera or a customer. It ends up in metrics and files, so control characters are spelt out.
Source = Annotated[str, Field(max_length=64), AfterValidator(printable)]
Deadline = Annotated[
    float | None,
    Field(
        gt=0, le=86_400_000, description="Milliseconds within which to answer, or else to refuse."
    ),
]

_PARSE_IN_THREAD_FROM = 256 * 1024
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}[{\[]")
_FORM_START = re.compile(rb"(?:\r\n)?--([!-~]{1,200})\r\ncontent-", re.IGNORECASE)
_FIELD_NAME = re.compile(rb';\s*name\s*=\s*"?([^";\n]*)', re.IGNORECASE)
_FILE_NAME = re.compile(rb';\s*filename\*?\s*=\s*"?([^";\n]*)', re.IGNORECASE)
_FILE_TYPE = re.compile(rb"^image/", re.IGNORECASE | re.MULTILINE)
_NUMBERING = b"0123456789[]"
_BINARY = re.compile(rb"[\0-\x08]")

SPARE_VALUES = 10_000  # JSON values or form fields beside the images.

_DATA_URL = re.compile(r"\s*data:[^,]*,")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class AdmittedRequest:
    """Its block runs once the body is in, until the deadline passes or the client leaves."""

    def __init__(
        self,
        request: Request,
        admission: Admission,
        limits: Limits,
        inflater: Inflater,
        deadline_ms: float | None,
    ) -> None:
        self.model = model_of(request.scope)
        self.reservation = Reservation(admission, self.model.key)
        self._seconds = deadline_ms / 1000 if deadline_ms else math.inf
        self._due = time.perf_counter() + self._seconds
        self._request = request
        self._limits = limits
        self._inflater = inflater
        self._body = b""

    async def __aenter__(self) -> Self:
        deflated = is_deflated(self._request.headers)
        self._timer = RequestTimer(self._limits, self._seconds)
        try:
            self._body = await _read_body(self._request.receive, self.reservation)
            self._timer.body_arrived(self._request.scope, self._request.receive)
            if deflated:
                await self._inflate()
            self.reservation.enter_queue(self._seconds)
        except BaseException as error:
            self._release(error)
            raise
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._release(error)

    def job(self) -> Job:
        """For the bundle that is in use now."""
        return Job(self.model.predictor, self.model.key, self._due)

    def take_body(self) -> bytes:
        """Only once: the reservation covers one copy, so the body must go once it is parsed."""
        body, self._body = self._body, b""
        return body

    async def _inflate(self) -> None:
        sent = self.take_body()
        body = await self._inflater.inflate(sent)
        self.reservation.hold(max(0, len(body) - len(sent)))
        self._body = body

    def _release(self, error: BaseException | None) -> None:
        self.reservation.release()
        self._timer.stop(error)


class RequestReader:
    def __init__(self, pipeline: Pipeline, limits: Limits) -> None:
        self._pipeline = pipeline
        self._limits = limits
        self._inflater = Inflater(limits)

    def admit(self, request: Request, deadline_ms: float | None = None) -> AdmittedRequest:
        admission = self._pipeline.admission
        return AdmittedRequest(request, admission, self._limits, self._inflater, deadline_ms)

    async def in_turns(
        self,
        reservation: Reservation,
        job: Job,
        images: int,
        attempt: Callable[[int], Awaitable[None]],
    ) -> None:
        """Calls `attempt`, which must not raise, with the position of each image.

        Only a few images queue at a time, so other requests get their turn between them.
        """
        at_once = (
            1
            if reservation.explains
            else min(self._pipeline.images_per_turn(job.predictor), images)
        )
        reservation.expect_batch(images, at_once)

        async def work_through(remaining: Iterator[int]) -> None:
            for position in remaining:
                await attempt(position)
                reservation.image_done()
                await asyncio.sleep(0)  # An image that fails on the loop has not yielded.

        remaining = iter(range(images))
        # Not a TaskGroup: a cancelled one keeps the uploads alive in a reference cycle.
        await asyncio.gather(*(work_through(remaining) for _ in range(at_once)))


async def _read_body(receive: Receive, reservation: Reservation) -> bytes:
    with io.BytesIO() as body:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            reservation.hold(body.write(message.get("body", b"")))
            if not message.get("more_body"):
                return body.getvalue()


class UploadParser:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._thread = ThreadPool("parse", 1)  # Parsing holds a body several times over.

    async def image(self, body: bytes, headers: Headers) -> bytes:
        uploads = await self._find(body, headers, "image")
        if len(uploads) > 1:
            raise InputError(
                "malformed_request",
                f"This route takes one image and got {len(uploads)}. Send them to /predict/batch.",
            )
        if isinstance(uploads[0], InputError):
            raise uploads[0]
        return uploads[0]

    async def images(self, body: bytes, headers: Headers) -> list[Upload]:
        return await self._find(body, headers, "images")

    async def _find(self, body: bytes, headers: Headers, key: str) -> list[Upload]:
        """The body decides, not the content type: clients often send a wrong one, or none."""
        if not body:
            raise InputError("missing_image", "The request has no body. Send an image's bytes.")
        if boundary := _boundary(body, headers.get("content-type", "")):
            parse = partial(_multipart_files, body, boundary, key, self._limits.max_images)
        elif _JSON_START.match(body):
            parse = partial(_json_files, body, key, self._limits)
        else:
            return [body]
        return parse() if len(body) < _PARSE_IN_THREAD_FROM else await self._thread.run(parse)


def _boundary(body: bytes, content_type: str) -> bytes | None:
    """A header that was set by hand lacks it, or has another than the body."""
    if start := _FORM_START.match(body):
        return start[1]
    if not content_type.lower().startswith("multipart/form-data"):
        return None
    return parse_options_header(content_type)[1].get(b"boundary")


def check_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise InputError("too_many_images", f"A request may hold at most {max_images} images.")


def _json_files(body: bytes, key: str, limits: Limits) -> list[Upload]:
    advice = f"Send at most {limits.max_images} images, each as one base64 string."
    values = 2 * limits.max_images  # A data URL's comma counts as one more.
    document = load_json(body, values, limits.max_json_depth, advice)
    value = document.get(key) if isinstance(document, dict) else None
    if key == "image" and value is not None:
        return [from_base64(value)]
    if isinstance(value, list) and value:
        check_count(len(value), limits.max_images)
        return [from_base64(text) for text in value]
    raise InputError(
        "missing_image",
        'Send {"image": "<base64>"} to /predict, or {"images": ["<base64>", …]} to /predict/batch.',
    )


class _Part(NamedTuple):
    field: bytes  # Without its number: `images[0]` and `images[1]` are one field.
    content: bytes
    is_file: bool
    is_blank: bool  # A file input that was left empty.

    @classmethod
    def of(cls, header_values: bytes, content: bytes) -> Self:
        field, name = _FIELD_NAME.search(header_values), _FILE_NAME.search(header_values)
        is_file = name or _FILE_TYPE.search(header_values) or _BINARY.search(content, 0, 64)
        is_blank = not content and not (name and name[1])
        unnumbered = field[1].translate(None, _NUMBERING) if field else b""
        return cls(unnumbered, content, bool(is_file), is_blank)


def _multipart_files(body: bytes, boundary: bytes, key: str, max_images: int) -> list[Upload]:
    """In a batch, whatever stands among the images keeps its place, so that no answer shifts."""
    parts = _form_parts(body, boundary, max_images)
    fields = {part.field for part in parts if part.is_file}
    files = [part for part in parts if part.is_file or part.field in fields]
    if key == "image":
        files = [part for part in files if part.is_file and not part.is_blank]
    while files and files[-1].is_blank:
        files.pop()
    if not files:
        raise InputError(
            "missing_image", "The form holds no file. With curl, write -F image=@FILE, with the @."
        )
    check_count(len(files), max_images)
    return [part.content for part in files]


def _form_parts(body: bytes, boundary: bytes, max_images: int) -> list[_Part]:
    """Parsed in memory: nothing spools to disk."""
    parts: list[_Part] = []
    headers, content = bytearray(), bytearray()
    images = 0
    complete = False

    def end_part() -> None:
        nonlocal images
        parts.append(part := _Part.of(bytes(headers), bytes(content)))
        check_count(images := images + (part.is_file and not part.is_blank), max_images)
        if len(parts) - images > SPARE_VALUES:
            raise InputError("body_too_large", f"The form has over {SPARE_VALUES:,} fields.")
        headers.clear()
        content.clear()

    def end_form() -> None:
        nonlocal complete
        complete = True

    try:
        MultipartParser(
            boundary,
            {
                "on_header_value": lambda data, start, end: headers.extend(data[start:end]),
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_part_data": lambda data, start, end: content.extend(data[start:end]),
                "on_part_end": end_part,
                "on_end": end_form,
            },
        ).write(body)
    except ValueError as error:
        raise InputError("malformed_request", f"The multipart body is damaged: {error}.") from error
    if not complete:
        raise InputError("malformed_request", "The multipart body ends before its last boundary.")
    return parts


def load_json(body: bytes, max_values: int, max_depth: int, advice: str) -> Any:
    """`advice` says what to send in the place of too many values."""
    # Counted first, because a parsed `[],` takes twenty times its size.
    if sum(map(body.count, b",[{")) > max_values + SPARE_VALUES:
        raise InputError("json_too_complex", f"The JSON has too many values. {advice}")
    try:
        document = json.loads(body)
        if _depth(document) <= max_depth:
            return document
    except ValueError as error:
        raise InputError("malformed_request", f"The body is not valid JSON: {error}.") from error
    except RecursionError:
        pass
    raise InputError("json_too_complex", f"The JSON is nested more than {max_depth} deep.")


def from_base64(text: object) -> bytes | InputError:
    """Takes data URLs, line breaks, the URL-safe alphabet and missing padding."""
    if not isinstance(text, str):
        return InputError("malformed_request", "An image in JSON must be a base64 string.")
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    try:
        compact = text.encode("ascii").translate(_URL_SAFE_TO_STANDARD, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), validate=True)
    except ValueError:
        return InputError(
            "malformed_request",
            "The image is not valid base64. Send the file's content, not a URL or a path.",
        )


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
