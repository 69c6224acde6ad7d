"""Metrics about how the service copes. No label value is taken from a request."""

from typing import Literal, get_args

from service.core.captures import Outcome, Purpose
from service.core.errors import ShedReason
from service.monitoring.instruments import Instruments

ReloadOutcome = Literal["ok", "failed"]

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)


class TrafficMetrics:
    def __init__(self, make: Instruments) -> None:
        self._requests = make.counters("requests", "HTTP requests answered.", "route", "status")
        self._latency = make.histograms(
            "request_duration_seconds", "Time to answer a request.", _SECONDS, "route"
        )
        self._stages = make.histograms(
            "stage_duration_seconds",
            "Time in a stage: decode and queue for each image, inference for each batch.",
            _SECONDS,
            "stage",
        )
        self._batch_size = make.histogram("batch_size", "Images in a batch.", _BATCH_SIZES)
        self._shed = make.counters(
            "shed", "Requests, and images of a batch, refused for want of capacity.", "reason"
        )
        self._reloads = make.counters("reloads", "Attempts to change the model.", "outcome")
        self._restarts = make.counter("worker_restarts", "Workers that ended and were replaced.")
        self._captures = make.counters(
            "captures", "Images chosen for capture, and what became of them.", "purpose", "outcome"
        )
        # A series that first appears at 1 shows no increase, so each starts at 0.
        for reason in get_args(ShedReason):
            self._shed(reason)
        for outcome in get_args(ReloadOutcome):
            self._reloads(outcome)

    def request_ended(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._latency(route).observe(seconds)

    def stage_took(self, stage: str, seconds: float) -> None:
        self._stages(stage).observe(seconds)

    def batch_ran(self, size: int) -> None:
        self._batch_size.observe(size)

    def shed(self, reason: ShedReason) -> None:
        self._shed(reason).inc()

    def reload_ended(self, outcome: ReloadOutcome) -> None:
        self._reloads(outcome).inc()

    def capture_ended(self, purpose: Purpose, outcome: Outcome) -> None:
        self._captures(purpose, outcome).inc()

    def worker_replaced(self) -> None:
        self._restarts.inc()
