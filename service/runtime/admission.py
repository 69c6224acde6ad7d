"""Takes on only the requests that can be answered soon, and held in memory until then."""

from collections.abc import Callable
from typing import Self

from service.core.errors import InputError, UnavailableError
from service.runtime.limits import Limits

_SMALL_BODY = 2**20
_SHARE_OF_LARGE_BODIES = 0.75  # The rest is kept for small ones.


class Admission:
    """One worker's books. `wait_behind(n)` gives the seconds that n queued images take."""

    def __init__(self, limits: Limits, wait_behind: Callable[[int], float]) -> None:
        self._limits = limits
        self._wait_behind = wait_behind
        self.held_bytes = 0
        self.queued_images = 0  # Those that a new image would wait behind.
        self.owed_images = 0  # Also those that batch requests have yet to queue.

    def check_body(self, size: int, already_held: int = 0) -> None:
        """A body that is alone always fits."""
        limits = self._limits
        if size > limits.max_body_bytes:
            raise InputError(
                "body_too_large", f"The request body is over {limits.max_body_bytes:,} bytes."
            )
        others = self.held_bytes - already_held
        share = 1 if size <= _SMALL_BODY else _SHARE_OF_LARGE_BODIES
        if others and others + size > share * limits.max_held_bytes:
            raise UnavailableError(
                "memory", "The service holds as many uploads as it can. Try again shortly."
            )

    def check_queue(self) -> None:
        check_wait(self._wait_behind(self.queued_images), self._limits.acceptable_wait)

    def check_backlog(self, own_images: int) -> None:
        """Batches take turns, so each must outlast the whole of the others."""
        check_wait(self._wait_behind(self.owed_images - own_images), self._limits.deadline / 2)


class Ticket:
    """One request's entry in the books, struck out when its `with` block ends.

    Only what has arrived is booked, so a client that promises much and stalls displaces nobody.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._bytes = self._queued = self._owed = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.held_bytes -= self._bytes
        self._book(queued=0, owed=0)

    def hold(self, size: int) -> None:
        """Some more of the body has arrived."""
        self._admission.check_body(self._bytes + size, self._bytes)
        self._admission.held_bytes += size
        self._bytes += size

    def enter_queue(self) -> None:
        """The whole body has arrived. Until it is parsed, it counts as one image."""
        self._admission.check_queue()
        self._book(queued=1, owed=1)

    def expect_batch(self, images: int, at_once: int) -> None:
        self._admission.check_backlog(self._owed)
        self._book(queued=min(images, at_once), owed=images)

    def image_done(self) -> None:
        self._book(queued=min(self._queued, self._owed - 1), owed=self._owed - 1)

    def _book(self, queued: int, owed: int) -> None:
        self._admission.queued_images += queued - self._queued
        self._admission.owed_images += owed - self._owed
        self._queued, self._owed = queued, owed


def check_wait(seconds: float, limit: float) -> None:
    if seconds > limit:
        raise UnavailableError(
            "wait",
            f"The service has {seconds:.1f} s of work queued. Try again shortly.",
            retry_after=seconds,
        )
