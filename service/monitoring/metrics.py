"""All of one worker's metrics."""

from service.monitoring.answers import AnswerMetrics
from service.monitoring.exposition import render
from service.monitoring.instruments import Instruments
from service.monitoring.traffic import TrafficMetrics


class Metrics:
    def __init__(self) -> None:
        self._instruments = Instruments()
        self.traffic = TrafficMetrics(self._instruments)
        self.answers = AnswerMetrics(self._instruments)

    def render(self) -> bytes:
        return render(self._instruments.registry)
