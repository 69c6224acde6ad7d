"""Request bodies that come as gzip or deflate."""

import time
import zlib
from functools import partial

from starlette.datastructures import Headers

from demur.errors import InputError
from demur.service.api.errors import UnsupportedEncodingError
from demur.service.runtime.admission import LatencyEstimate, Limits, check_wait
from demur.service.runtime.decoder import ThreadPool

_DEFLATED = {"gzip", "x-gzip", "deflate"}
_COMPRESSED = {*_DEFLATED, "br", "zstd", "compress", "x-compress", "dcb", "dcz"}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_GZIP_START = b"\x1f\x8b"
_USUAL_GROWTH = 8  # A photograph's pixels as JSON text shrink by less.
_USUAL_SIZE = 8 * 2**20  # A full-HD bitmap, however well it shrinks.
_INFLATED_A_SECOND = 300e6  # Bytes. A first guess.


def is_deflated(headers: Headers) -> bool:
    """A word that names no compression is passed over: some clients put a charset there."""
    words = ",".join(headers.getlist("content-encoding")).lower().replace(",", " ").split()
    codings = [word for word in words if word in _COMPRESSED]
    if len(codings) > 1 or not _DEFLATED.issuperset(codings):
        raise UnsupportedEncodingError(
            f"Content-Encoding may be gzip or deflate, and is {', '.join(codings[:4])}."
        )
    return bool(codings)


def inflate(body: bytes, max_bytes: int) -> bytes:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        inflated = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise InputError(
            "malformed_request", f"The compressed body is damaged: {error}."
        ) from error
    if len(inflated) > max_bytes:
        raise InputError("body_too_large", f"The request body inflates past {max_bytes:,} bytes.")
    if not stream.eof:
        raise InputError("malformed_request", "The compressed body is cut short.")
    if stream.unused_data.startswith(_GZIP_START):
        raise InputError("malformed_request", "The body has several gzip members. Send it as one.")
    return inflated


class Inflater:
    """Bodies that grow manyfold have a thread of their own, and hold up only one another."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # One thread each, since nothing is reserved for a body until it is inflated.
        self._usual, self._large = ThreadPool("inflate", 1), ThreadPool("inflate-large", 1)
        self._waiting = 0
        self._latency = LatencyEstimate(limits.max_body_bytes / _INFLATED_A_SECOND)

    async def inflate(self, body: bytes) -> bytes:
        if (usual := _USUAL_GROWTH * len(body) + _USUAL_SIZE) >= self._limits.max_body_bytes:
            return await self._inflate_large(body)
        try:
            return await self._usual.run(partial(inflate, body, usual))
        except InputError as error:
            if error.code != "body_too_large":
                raise
        return await self._inflate_large(body)

    async def _inflate_large(self, body: bytes) -> bytes:
        def job() -> bytes:
            started = time.perf_counter()
            try:
                return inflate(body, self._limits.max_body_bytes)
            finally:
                self._latency.record(time.perf_counter() - started)

        check_wait(self._waiting * self._latency.seconds, self._limits.acceptable_wait)
        self._waiting += 1
        try:
            return await self._large.run(job)
        finally:
            self._waiting -= 1
