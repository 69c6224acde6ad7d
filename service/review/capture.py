"""Capture: keeps deferred images, and a random audit sample, within a disk quota."""

import asyncio
import json
import logging
import secrets
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self, get_args

import numpy as np
from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from demur.data.captures import EXTENSIONS, CaptureOutcome, DatabaseOptions, Purpose, capture_name
from demur.data.served import model_captures
from demur.errors import DemurError
from demur.images.decoding import DecodeRule, identify, picture_of, to_png
from demur.service.review.folder import CaptureFolder
from demur.tensors import Pixels

Details = Callable[[], Mapping[str, Any]]
Register = Callable[[Path], None]  # Is told of each image that was kept.

WRITE_TIMEOUT = 2.0  # Seconds for which an answer waits until its capture can take a label.
MAX_BACKLOG = 64 * 2**20  # Bytes that may wait for each folder's writer.
MAX_METADATA = 2**20  # Bytes. More than this beside the pixels is padding.

_MOST_BYTES_A_PIXEL = 8  # Four channels of 16 bits.
_OVERHEAD = 16_384  # What a waiting image costs besides its own bytes, generously.

logger = logging.getLogger(__name__)


class CaptureOptions(DatabaseOptions):
    capture: Path | None = Field(
        None, description="keep deferred images, and a random audit sample, in this folder"
    )
    audit_rate: float = Field(
        0.01, ge=0, le=1, description="share of all images that the audit sample draws"
    )
    max_capture_bytes: PositiveInt = Field(
        2**30, description="disk quota of the capture folder, half for each of its two parts"
    )
    evict_unlabelled: bool = Field(
        False, description="near the quota, delete the oldest captures that never had a verdict"
    )
    review_key: SecretStr | None = Field(
        None, description="turn on /review and /feedback, for whoever has this key"
    )

    @field_validator("review_key", mode="before")
    @classmethod
    def _without_line_break(cls, key: object) -> object:
        return key.strip() or None if isinstance(key, str) else key

    @model_validator(mode="after")
    def _has_something_to_review(self) -> Self:
        if self.review_key and not self.capture:
            raise ValueError("--review-key needs --capture: only captured images can be labelled")
        if self.review_database and not self.review_key:
            raise ValueError("--review-database needs --review-key")
        if self.evict_unlabelled and not self.review_key:
            raise ValueError("--evict-unlabelled needs --review-key")
        if self.review_key and self.review_key == getattr(self, "api_key", None):
            raise ValueError("--review-key must differ from --api-key, or any client could label")
        return self

    def folders(self, key: str = "") -> dict[Purpose, CaptureFolder]:
        """Apart, so that a flood of deferrals cannot crowd the audit out, and so bias it.

        Each model has both, in a folder named by its key.
        """
        return {
            purpose: CaptureFolder(self.capture / key / purpose, self.max_capture_bytes // 2)
            for purpose in get_args(Purpose)
            if self.capture
        }


class PendingCapture(NamedTuple):
    id: str
    writes: list[Future[bool]]  # One for each folder: whether the image was kept there.
    likely: bool  # The image before it was kept.


class CaptureSampler:
    """Chooses the images to keep, and writes them off the request path."""

    def __init__(
        self,
        options: CaptureOptions,
        observe: Callable[[Purpose, CaptureOutcome], None],
        random: Random | None = None,
        register: Register | None = None,
        key: str = "",
    ) -> None:
        self._waits = register is not None
        self._overdue: Future[bool] | None = None
        self._audit_rate = options.audit_rate
        self._random = random or Random()
        self._writers = {
            purpose: _Writer(folder, purpose, observe, register)
            for purpose, folder in options.folders(key).items()
        }

    def offer(
        self, image: bytes | Pixels, rule: DecodeRule, deferred: bool, details: Details
    ) -> PendingCapture | None:
        """Returns at once. An image drawn for the audit is kept there whether deferred or not."""
        if not self._writers:
            return None
        chosen = {"audit": self._random.random() < self._audit_rate, "deferred": deferred}
        if not any(chosen.values()):
            return None
        now = datetime.now(UTC)
        stem = f"{now:%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}"
        writers = [writer for purpose, writer in self._writers.items() if chosen[purpose]]
        writes = [writer.submit(_Offered(stem, image, rule, now, details)) for writer in writers]
        return PendingCapture(stem, writes, any(writer.is_keeping for writer in writers))

    async def capture_id(self, capture: PendingCapture, may_wait: bool = True) -> str | None:
        """Under review, only when it can take a label. A stalled disk is waited for only once."""
        if not (self._waits and may_wait):
            return capture.id if capture.likely else None
        if self._overdue and not self._overdue.done():
            return None
        _, late = await asyncio.wait(
            [*map(asyncio.wrap_future, capture.writes)], timeout=WRITE_TIMEOUT
        )
        if late:
            self._overdue = next((write for write in capture.writes if not write.done()), None)
        return capture.id if any(w.done() and w.result() for w in capture.writes) else None

    @property
    def audit_fails(self) -> bool:
        """This worker's last audit image was lost, and not to the quota."""
        return self._writers["audit"].fails

    def flush(self) -> None:
        """Writes what still waits."""
        for writer in self._writers.values():
            writer.flush()


def check_capture_folder(options: CaptureOptions, keys: Collection[str] = ("",)) -> None:
    """For the models with these keys."""
    if options.capture and "" not in keys and (options.capture / "audit").exists():
        raise DemurError(
            f"--capture {options.capture} holds one model's captures, whose labels and alarms "
            "would be passed over. Move all that it holds, hidden files too, into a new folder "
            "there that has that model's name."
        )
    if options.capture and "" in keys and (found := model_captures(options.capture)):
        raise DemurError(
            f"--capture {options.capture} holds a folder for each model, whose labels and alarms "
            f"would be passed over. Give this model's own, or a new one. There are "
            f"{[each.name for each in found]}."
        )
    try:
        for key in set(keys) - set(get_args(Purpose)):  # No model may have those names.
            for folder in options.folders(key).values():
                folder.open()
    except OSError as error:
        raise DemurError(
            f"Cannot write to --capture {options.capture}: {error.strerror}."
        ) from error


class _Offered(NamedTuple):
    stem: str
    image: bytes | Pixels
    rule: DecodeRule
    time: datetime
    details: Details

    @property
    def cost(self) -> int:
        return _OVERHEAD + (len(self.image) if isinstance(self.image, bytes) else self.image.nbytes)

    def file(self) -> tuple[bytes, str]:
        """With its extension. It is as it was sent, unless padding would take the quota."""
        if not isinstance(image := self.image, bytes):
            return to_png(image), "png"
        with identify(image) as opened:
            kind, side = str(opened.format), max(opened.size)
            most = _MOST_BYTES_A_PIXEL * opened.width * opened.height + MAX_METADATA
        if kind == "PNG" and len(image) > MAX_METADATA:
            image = _without_padding(image)
        if len(image) <= most:
            return image, EXTENSIONS[kind]
        return to_png(np.asarray(picture_of(image, self.rule, side))), "png"


def _without_padding(png: bytes) -> bytes:
    """It loses any huge chunks that hold no pixels, and a long tail after its end."""
    kept, at, kind = [png[:8]], 8, b""
    while at < len(png) and kind != b"IEND":
        size, kind = int.from_bytes(png[at : at + 4]), png[at + 4 : at + 8]
        if size <= MAX_METADATA or kind == b"IDAT":
            kept.append(png[at : at + size + 12])
        at += size + 12
    return b"".join(kept) if len(png) - sum(map(len, kept)) > MAX_METADATA else png


class _Writer:
    def __init__(
        self,
        folder: CaptureFolder,
        purpose: Purpose,
        observe: Callable[[Purpose, CaptureOutcome], None],
        register: Register | None,
    ) -> None:
        self._folder = folder
        self._register = register
        self._purpose: Purpose = purpose
        self._observe = observe
        self._thread = ThreadPoolExecutor(1, f"demur-{purpose}")
        self._backlog = 0
        self._counting = threading.Lock()
        self._last: CaptureOutcome = "kept"

    @property
    def is_keeping(self) -> bool:
        return self._last == "kept" and self._backlog < MAX_BACKLOG

    @property
    def fails(self) -> bool:
        return self._last == "error" or self._backlog >= MAX_BACKLOG

    def submit(self, offered: _Offered) -> Future[bool]:
        with self._counting:
            if self._backlog >= MAX_BACKLOG:  # Whatever its size, so as to favour none.
                self._observe(self._purpose, "backlog")
                dropped = Future[bool]()
                dropped.set_result(False)
                return dropped
            self._backlog += offered.cost
        return self._thread.submit(self._write, offered)

    def flush(self) -> None:
        self._thread.submit(lambda: None).result()

    def _write(self, offered: _Offered) -> bool:
        outcome: CaptureOutcome
        try:
            outcome = "kept" if self._keep(offered) else "quota"
            problem = "its half of --max-capture-bytes is full"
        except Exception as error:  # Whatever it is, it must cost no more than this image.
            outcome, problem = "error", str(error).removesuffix(".")
        with self._counting:
            self._backlog -= offered.cost
        if outcome not in ("kept", self._last):
            logger.warning("Not capturing %s images: %s.", self._purpose, problem)
        self._last = outcome
        self._observe(self._purpose, outcome)
        return outcome == "kept"

    def _keep(self, offered: _Offered) -> bool:
        """The record first, so that no image is ever without one."""
        image, extension = offered.file()
        record = {"time": offered.time.isoformat(), "kept_for": self._purpose, **offered.details()}
        name, beside = (capture_name(offered.stem, self._purpose, e) for e in (extension, "json"))
        kept = self._folder.put({beside: json.dumps(record, indent=1).encode(), name: image})
        if kept and self._register:
            self._register(self._folder.path / name)
        return kept
