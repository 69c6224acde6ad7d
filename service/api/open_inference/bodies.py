"""A body on the wire: a JSON object, and then the bytes of the binary tensors."""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import Response
from pydantic import ValidationError

from service.api.json_bodies import load_json
from service.api.open_inference.schemas import InferenceRequest
from service.core.errors import InputError

JSON_LENGTH = "Inference-Header-Content-Length"
MAX_JSON_VALUES = 2**20

_ELEMENT_LENGTH = struct.Struct("<I")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def malformed(message: str) -> InputError:
    return InputError("malformed_request", message)


def inflate(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise malformed(f"Content-Encoding may be gzip or deflate, and is {encoding[:40]!r}.")
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        inflated = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise malformed(f"The compressed body is damaged: {error}.") from error
    if len(inflated) > max_bytes:
        raise InputError("body_too_large", f"The request body inflates past {max_bytes:,} bytes.")
    if not stream.eof:
        raise malformed("The compressed body is cut short.")
    return inflated


def read_request(
    body: bytes, json_length: str | None, max_depth: int
) -> tuple[InferenceRequest, memoryview]:
    """The request object, and the binary data after it."""
    end = len(body) if json_length is None else _length(json_length, len(body))
    document = load_json(body[:end], MAX_JSON_VALUES, max_depth, "Send the tensor as binary data.")
    if not isinstance(document, dict):
        raise malformed('The body must be a JSON object with "inputs".')
    try:
        return InferenceRequest.model_validate(_without_nulls(document)), memoryview(body)[end:]
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise malformed(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def write_response(document: dict[str, Any], binary: list[bytes]) -> Response:
    head = json.dumps(document, separators=(",", ":")).encode()
    if not binary:
        return Response(head, media_type="application/json")
    return Response(
        b"".join([head, *binary]),
        headers={JSON_LENGTH: str(len(head))},
        media_type="application/octet-stream",
    )


def pack_elements(elements: Iterable[bytes]) -> bytes:
    """A BYTES tensor: each element after its length."""
    return b"".join(_ELEMENT_LENGTH.pack(len(element)) + element for element in elements)


def unpack_elements(data: memoryview) -> Iterator[bytes]:
    while data:
        start = _ELEMENT_LENGTH.size
        end = start + int.from_bytes(data[:start], "little")
        if end > len(data):
            raise malformed(
                "A BYTES element is cut short. Put each file's length before it, in 4 bytes, "
                "little-endian."
            )
        yield bytes(data[start:end])
        data = data[end:]


def _length(header: str, most: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and 0 < int(header) <= most):
        raise malformed(f"{JSON_LENGTH} must be the length of the JSON object, from 1 to {most}.")
    return int(header)


def _without_nulls(part: dict[str, Any]) -> dict[str, Any]:
    """Some clients write null for an optional field that they leave out."""
    part = {key: value for key, value in part.items() if value is not None}
    for key in ("inputs", "outputs"):
        if isinstance(part.get(key), list):
            part[key] = [_without_nulls(x) if isinstance(x, dict) else x for x in part[key]]
    return part
