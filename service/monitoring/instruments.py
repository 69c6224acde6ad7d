"""Makes metrics in one registry, with names that start with `demur_`."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class Instruments:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"demur_{name}", meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        """With several workers, the value last set by any of them is the one shown."""
        return Gauge(
            f"demur_{name}", meaning, labels, registry=self.registry, multiprocess_mode="mostrecent"
        )

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str
    ) -> Histogram:
        return Histogram(f"demur_{name}", meaning, labels, buckets=buckets, registry=self.registry)
