"""How long an image has lately taken."""

_KEPT = 0.9  # The weight that the past keeps at each new measurement.


class Pace:
    """Recent seconds over recent images, so that a large batch weighs more than a small one."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._images = 0.0

    def record(self, seconds: float, images: int = 1) -> None:
        self._seconds = _KEPT * self._seconds + seconds
        self._images = _KEPT * self._images + images

    @property
    def seconds(self) -> float:
        """For one image. Zero until something is recorded."""
        return self._seconds / self._images if self._images else 0.0
