"""Metrics about how the service copes. No label value is taken from a request."""

from service.monitoring.instruments import Instruments

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


class TrafficMetrics:
    def __init__(self, make: Instruments) -> None:
        self._requests = make.counter("requests", "HTTP requests answered.", "route", "status")
        self._latency = make.histogram(
            "request_duration_seconds", "Time to answer a request.", _SECONDS, "route"
        )
        self._stages = make.histogram(
            "stage_duration_seconds",
            "Time in a stage: decode and queue for each image, inference for each batch.",
            _SECONDS,
            "stage",
        )
        self._batch_size = make.histogram("batch_size", "Images in a batch.", _BATCH_SIZES)

    def request_ended(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def stage_took(self, stage: str, seconds: float) -> None:
        self._stages.labels(stage).observe(seconds)

    def batch_ran(self, size: int) -> None:
        self._batch_size.observe(size)
