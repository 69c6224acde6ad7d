"""Reads JSON from strangers within limits, and the base64 inside it."""

import base64
import json
import re
from typing import Any

from service.core.errors import InputError

SPARE_VALUES = 10_000  # JSON values or form fields beside the images.

_DATA_URL = re.compile(r"\s*data:[^,]*,")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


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
