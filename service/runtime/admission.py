"""Admission control: takes on only the requests that can be answered soon, and held until then."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from demur.errors import InputError, UnavailableError
from demur.images.decoding import MAX_PIXELS

Seconds = Annotated[float, Field(gt=0, le=86_400)]

_SMALL_BODY = 2**20
_SHARE_OF_LARGE_BODIES, _SHARE_OF_SMALL_BODIES = 0.75, 0.9  # Of all that may be held.

LIGHT_SECONDS = 0.005  # For an image. Up to this, the trip to a thread and back is felt.

_KEPT = 0.9  # The weight that the past keeps at each new measurement.
_OUTLIER = 8  # A measurement counts as at most this many times the estimate so far.


class Limits(BaseModel):
    max_body_bytes: PositiveInt = Field(64 * 2**20, description="largest request body")
    max_pixels: PositiveInt = Field(MAX_PIXELS, description="most pixels in one image")
    max_images: PositiveInt = Field(256, description="most images in one batch request")
    batch_size: PositiveInt | None = Field(
        None, description="most images that the model runs at once (default: by its pace)"
    )
    max_json_depth: int = Field(16, ge=2, le=256, description="deepest nesting in a JSON body")
    max_held_bytes: PositiveInt = Field(
        256 * 2**20, description="most bytes of request bodies that a worker holds at once"
    )
    max_decode_bytes: PositiveInt = Field(
        2**30, description="most memory that a worker spends on decoding large images"
    )
    max_wait: Seconds = Field(
        3, description="refuse a request that would queue for more seconds than this"
    )
    deadline: Seconds = Field(
        30, description="seconds from the end of its upload within which a request is answered"
    )
    upload_timeout: Seconds = Field(
        60, description="seconds that a client has to send its headers, and again for its body"
    )

    @property
    def acceptable_wait(self) -> float:
        """A wait is an estimate, so it must leave room before the deadline."""
        return min(self.max_wait, self.deadline / 2)

    @property
    def longest_request(self) -> float:
        return self.upload_timeout + self.deadline


@dataclass
class ModelLoad:
    """What one model's requests hold."""

    held_bytes: int = 0
    queued_images: int = 0  # Those that a new image would wait behind.
    owed_images: int = 0  # Also those that batch requests have yet to queue.


class Admission:
    """What one worker has taken on. `pace(key)` is the seconds that a model takes for an image.

    Explanations wait for a thread of their own, and are admitted by its pace.
    """

    def __init__(
        self, limits: Limits, pace: Callable[[str], float], overdue: Callable[[], float]
    ) -> None:
        """`overdue` is for how long the oldest batch has run, which may say more than the pace."""
        self._limits = limits
        self._pace, self._overdue = pace, overdue
        self.loads = defaultdict[str, ModelLoad](ModelLoad)
        self.held_bytes = 0
        self.queued_explanations = self.owed_explanations = 0  # Among the images.
        self.explanation_latency = LatencyEstimate()

    def check_body(self, key: str, size: int, already_held: int = 0) -> None:
        """A body that is alone always fits, and some room is kept for a model that has none."""
        limits = self._limits
        if size > limits.max_body_bytes:
            raise InputError(
                "body_too_large", f"The request body is over {limits.max_body_bytes:,} bytes."
            )
        others = self.held_bytes - already_held
        share = _SHARE_OF_SMALL_BODIES if size <= _SMALL_BODY else _SHARE_OF_LARGE_BODIES
        if self.loads[key].held_bytes == already_held:
            share = 1
        if others and others + size > share * limits.max_held_bytes:
            raise UnavailableError(
                "memory", "The service holds as many uploads as it can. Try again shortly."
            )

    def check_queue(self, key: str, seconds_left: float = math.inf) -> None:
        """A request with a near deadline goes ahead of the queue, and is judged by that."""
        if seconds_left > self._limits.acceptable_wait:
            wait = self._wait(key, self.loads[key].queued_images, attrgetter("queued_images"))
            check_wait(wait, self._limits.acceptable_wait)

    def check_backlog(self, key: str, own_images: int) -> None:
        """Batches take turns, so each must outlast the whole of the others."""
        wait = self._wait(key, self.loads[key].owed_images - own_images, attrgetter("owed_images"))
        check_wait(wait, self._limits.deadline / 2)

    def check_explanations(self, for_batch: bool) -> None:
        seconds = self.explanation_latency.seconds
        check_wait(self.queued_explanations * seconds, self._limits.acceptable_wait)
        if for_batch:
            check_wait(self.owed_explanations * seconds, self._limits.deadline / 2)

    def _wait(self, key: str, images: int, count: Callable[[ModelLoad], int]) -> float:
        """Models take turns, so no other gets more time meanwhile than this one needs."""
        own = images * self._pace(key)
        others = (
            count(load) * self._pace(k)
            for k, load in self.loads.items()
            if k != key and count(load)
        )
        return max(own + sum(min(own, each) for each in others), self._overdue())


class Reservation:
    """One request's share of it, until `release`.

    Only what has arrived is reserved, so a client that promises much and stalls displaces nobody.
    """

    def __init__(self, admission: Admission, key: str) -> None:
        self._admission, self._key, self._load = admission, key, admission.loads[key]
        self._bytes = self._queued = self._owed = 0
        self.explains = False

    def release(self) -> None:
        self._add_bytes(-self._bytes)
        self._reserve(queued=0, owed=0)

    def hold(self, size: int) -> None:
        """Some more of the body has arrived."""
        self._admission.check_body(self._key, self._bytes + size, self._bytes)
        self._add_bytes(size)

    def enter_queue(self, seconds_left: float) -> None:
        """The whole body has arrived. Until it is parsed, it counts as one image."""
        self._admission.check_queue(self._key, seconds_left)
        self._reserve(queued=1, owed=1)

    def expect_explanations(self, for_batch: bool) -> None:
        self._admission.check_explanations(for_batch)
        self._admission.queued_explanations += self._queued
        self._admission.owed_explanations += self._owed
        self.explains = True

    def expect_batch(self, images: int, at_once: int) -> None:
        self._admission.check_backlog(self._key, self._owed)
        self._reserve(queued=min(images, at_once), owed=images)

    def image_done(self) -> None:
        self._reserve(queued=min(self._queued, self._owed - 1), owed=self._owed - 1)

    def _add_bytes(self, size: int) -> None:
        self._admission.held_bytes += size
        self._load.held_bytes += size
        self._bytes += size

    def _reserve(self, queued: int, owed: int) -> None:
        self._load.queued_images += queued - self._queued
        self._load.owed_images += owed - self._owed
        if self.explains:
            self._admission.queued_explanations += queued - self._queued
            self._admission.owed_explanations += owed - self._owed
        self._queued, self._owed = queued, owed


def check_wait(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise UnavailableError(
            "wait",
            f"The service has {seconds:.1f} s of work queued. Try again shortly.",
            retry_after=seconds,
        )


class LatencyEstimate:
    """How long a unit of work has lately taken. A large job weighs more than a small one."""

    def __init__(self, seconds: float = 0, units: int = 1) -> None:
        """Starts from a first measurement, or a guess."""
        self._seconds = seconds
        self._units = float(units)

    def record(self, seconds: float, units: int = 1) -> None:
        """One stall, as while a model loads, must not pass for a queue that will never drain."""
        if self._seconds:
            seconds = min(seconds, _OUTLIER * self.seconds * units)
        self._seconds = _KEPT * self._seconds + seconds
        self._units = _KEPT * self._units + units

    @property
    def seconds(self) -> float:
        """For one unit."""
        return self._seconds / self._units
