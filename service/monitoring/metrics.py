"""All of one worker's metrics."""

from collections.abc import Callable, Iterable

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from service.monitoring.answers import AnswerMetrics
from service.monitoring.cells import Cells
from service.monitoring.instruments import Instruments
from service.monitoring.sharing import shared_folder
from service.monitoring.sources import SourceMetrics, SourceNames
from service.monitoring.tally import Tally
from service.monitoring.traffic import TrafficMetrics
from service.monitoring.window import Window


class Metrics:
    """A scrape shows this machine's figures, or those that `pooled` gives once it is set."""

    def __init__(self, max_sources: int = 0) -> None:
        self._instruments = Instruments(Cells(shared_folder()))
        self._window = Window(shared_folder())
        self.traffic = TrafficMetrics(self._instruments)
        sources = SourceMetrics(self._instruments, SourceNames(max_sources, shared_folder()))
        self.answers = AnswerMetrics(self._instruments, self._window, sources)
        self.pooled: Callable[[], Tally] | None = None

    def tally(self) -> Tally:
        return Tally.of(self._instruments.collect(), self._window.records())

    def collect(self) -> Iterable[Metric]:
        if self.pooled is None:
            families, records = self._instruments.collect(), self._window.records()
        else:
            tally = self.pooled()
            families, records = tally.metrics(), tally.recent
        return self.answers.current(families, self._window.latest(records))

    def render(self) -> bytes:
        return generate_latest(self)
