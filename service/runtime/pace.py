"""How long a unit of work, such as an image, has lately taken."""

LIGHT_SECONDS = 0.005  # For an image. Up to this, the trip to a thread and back is felt.

_KEPT = 0.9  # The weight that the past keeps at each new measurement.
_OUTLIER = 8  # A measurement counts as at most this many times the pace so far.


class Pace:
    """Recent seconds over recent units, so that a large job weighs more than a small one."""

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
