"""Finds the images in a request: the raw body, multipart files, or base64 in JSON."""

import asyncio
import base64
import json
import re
from typing import Any

from fastapi import Request
from python_multipart.multipart import MultipartParser, parse_options_header

from service.core.errors import InputError

Upload = bytes | InputError  # In a batch, a bad image keeps its place.

_PARSE_IN_THREAD_FROM = 256 * 1024
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_DATA_URL = re.compile(r"\s*data:[^,]*,")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


async def read_image(request: Request, max_bytes: int) -> bytes:
    uploads = await _read(request, "image", max_bytes)
    if len(uploads) > 1:
        raise InputError(
            "malformed_request",
            f"This route takes one image and got {len(uploads)}. Send them to /predict/batch.",
        )
    if isinstance(uploads[0], InputError):
        raise uploads[0]
    return uploads[0]


async def read_images(request: Request, max_bytes: int, max_images: int) -> list[Upload]:
    return await _read(request, "images", max_bytes, max_images)


async def _read(request: Request, key: str, max_bytes: int, max_images: int = 1000) -> list[Upload]:
    body = await _read_body(request, max_bytes)
    arguments = (body, request.headers.get("content-type", ""), key, max_images)
    if len(body) < _PARSE_IN_THREAD_FROM:
        return _parse(*arguments)
    return await asyncio.to_thread(_parse, *arguments)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    too_large = InputError("body_too_large", f"The request body is over {max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size > max_bytes:
            raise too_large
    return b"".join(chunks)


def _parse(body: bytes, content_type: str, key: str, max_images: int) -> list[Upload]:
    """The body decides, not the content type: clients often send a wrong one, or none."""
    if not body:
        raise InputError("missing_image", "The request has no body. Send an image file's bytes.")
    media_type, options = parse_options_header(content_type)
    if media_type.lower() == b"multipart/form-data" and b"boundary" in options:
        return _multipart_files(body, options[b"boundary"], max_images)
    if _JSON_START.match(body):
        texts = _json_images(body, key)
        _check_count(len(texts), max_images)
        return [_from_base64(text) for text in texts]
    return [body]


def _check_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise InputError("too_many_images", f"A request may hold at most {max_images} images.")


def _json_images(body: bytes, key: str) -> list[Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError("malformed_request", f"The body is not valid JSON: {error}.") from error
    value = document.get(key) if isinstance(document, dict) else None
    if key == "image" and value is not None:
        return [value]
    if isinstance(value, list) and value:
        return value
    raise InputError(
        "missing_image",
        'Send {"image": "<base64>"} to /predict, or {"images": ["<base64>", …]} to /predict/batch.',
    )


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
    complete = False

    def end_part() -> None:
        if re.search(rb";\s*filename\*?\s*=", headers, re.IGNORECASE):
            files.append(bytes(content))
            _check_count(len(files), max_images)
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
