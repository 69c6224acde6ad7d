"""Finds the images in a request: the raw body, multipart files, or base64 in JSON."""

import base64
import json
import re
from functools import partial
from typing import Any

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.datastructures import Headers

from service.core.errors import InputError
from service.runtime.limits import Limits
from service.runtime.threads import Threads

Upload = bytes | InputError  # In a batch, a bad image keeps its place.

_PARSE_IN_THREAD_FROM = 256 * 1024
_SPARE_VALUES = 10_000  # JSON values or form fields beside the images. They are ignored.
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}[{\[]")
_DATA_URL = re.compile(r"\s*data:[^,]*,")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class Uploads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._thread = Threads("parse", 1)  # Parsing holds a body several times over.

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
        if boundary := _boundary(headers.get("content-type", "")):
            parse = partial(_multipart_files, body, boundary, self._limits.max_images)
        elif _JSON_START.match(body):
            parse = partial(_json_files, body, key, self._limits)
        else:
            return [body]
        return parse() if len(body) < _PARSE_IN_THREAD_FROM else await self._thread.run(parse)


def _boundary(content_type: str) -> bytes | None:
    if not content_type.lower().startswith("multipart/form-data"):
        return None
    return parse_options_header(content_type)[1].get(b"boundary")


def _check_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise InputError("too_many_images", f"A request may hold at most {max_images} images.")


def _json_files(body: bytes, key: str, limits: Limits) -> list[Upload]:
    document = _load_json(body, limits)
    value = document.get(key) if isinstance(document, dict) else None
    if key == "image" and value is not None:
        return [_from_base64(value)]
    if isinstance(value, list) and value:
        _check_count(len(value), limits.max_images)
        return [_from_base64(text) for text in value]
    raise InputError(
        "missing_image",
        'Send {"image": "<base64>"} to /predict, or {"images": ["<base64>", …]} to /predict/batch.',
    )


def _load_json(body: bytes, limits: Limits) -> Any:
    # Counted first, because a parsed `[],` takes twenty times its size. A data URL has one comma.
    if sum(map(body.count, b",[{")) > 2 * limits.max_images + _SPARE_VALUES:
        raise InputError(
            "json_too_complex",
            f"The JSON has too many values. Send at most {limits.max_images} images, each as one "
            "base64 string.",
        )
    try:
        document = json.loads(body)
        if _depth(document) <= limits.max_json_depth:
            return document
    except ValueError as error:
        raise InputError("malformed_request", f"The body is not valid JSON: {error}.") from error
    except RecursionError:
        pass
    raise InputError(
        "json_too_complex", f"The JSON is nested more than {limits.max_json_depth} deep."
    )


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _from_base64(text: object) -> Upload:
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


def _multipart_files(body: bytes, boundary: bytes, max_images: int) -> list[Upload]:
    """Every part with a file name, in order. Parsed in memory: nothing spools to disk."""
    files: list[Upload] = []
    headers, content = bytearray(), bytearray()
    fields = 0
    complete = False

    def end_part() -> None:
        nonlocal fields
        if re.search(rb";\s*filename\*?\s*=", headers, re.IGNORECASE):
            files.append(bytes(content))
            _check_count(len(files), max_images)
        elif (fields := fields + 1) > _SPARE_VALUES:
            raise InputError("body_too_large", f"The form has over {_SPARE_VALUES:,} fields.")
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
                "on_part_data": lambda data, start, end: content.extend(data[start:end]),
                "on_part_end": end_part,
                "on_end": end_form,
            },
        ).write(body)
    except ValueError as error:
        raise InputError("malformed_request", f"The multipart body is damaged: {error}.") from error
    if not complete:
        raise InputError("malformed_request", "The multipart body ends before its last boundary.")
    if not files:
        raise InputError(
            "missing_image", "The form holds no file. With curl, write -F image=@FILE, with the @."
        )
    return files
