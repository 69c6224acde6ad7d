"""Makes metrics in one registry, with names that start with `demur_`."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram


class Instruments:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"demur_{name}", meaning, labels, registry=self.registry)

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str
    ) -> Histogram:
        return Histogram(f"demur_{name}", meaning, labels, buckets=buckets, registry=self.registry)
