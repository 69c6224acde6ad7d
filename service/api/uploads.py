"""Finds the images in a request: the raw body, multipart files, or base64 in JSON."""

import re
from functools import partial

from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.datastructures import Headers

from service.api.json_bodies import SPARE_VALUES, from_base64, load_json
from service.core.errors import InputError
from service.runtime.limits import Limits
from service.runtime.threads import Threads

Upload = bytes | InputError  # In a batch, a bad image keeps its place.

_PARSE_IN_THREAD_FROM = 256 * 1024
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,4096}[{\[]")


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
            check_count(len(files), max_images)
        elif (fields := fields + 1) > SPARE_VALUES:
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
