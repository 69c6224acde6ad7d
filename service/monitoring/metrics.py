"""All of one worker's metrics."""

from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from service.monitoring.answers import AnswerMetrics
from service.monitoring.exposition import recorded, shared_folder
from service.monitoring.instruments import Instruments
from service.monitoring.sources import SourceMetrics, SourceNames
from service.monitoring.traffic import TrafficMetrics
from service.monitoring.window import Window


class Metrics:
    def __init__(self, max_sources: int = 0) -> None:
        self._instruments = Instruments()
        self.traffic = TrafficMetrics(self._instruments)
        sources = SourceMetrics(self._instruments, SourceNames(max_sources, shared_folder()))
        self.answers = AnswerMetrics(self._instruments, Window(shared_folder()), sources)

    def collect(self) -> Iterable[Metric]:
        return self.answers.current(recorded(self._instruments.registry))

    def render(self) -> bytes:
        return generate_latest(self)
