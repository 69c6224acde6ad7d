"""What an operator would see during a run: memory, the probes and the metrics."""

import asyncio
import re
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.server import Server
from tests.harness.wire import Wire


class Watch:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.megabytes: list[int] = []
        self.failed_probes = 0
        self.slowest_probe = 0.0

    async def until(self, end: float) -> None:
        with Wire(self._server.port) as wire:
            while time.monotonic() < end:
                for path in ("/healthz", "/readyz", "/metrics"):
                    started = time.monotonic()
                    self.failed_probes += (await wire.ask(path)).status != 200
                    self.slowest_probe = max(self.slowest_probe, time.monotonic() - started)
                self.megabytes.append(resident_megabytes(self._server))
                await asyncio.sleep(1)


def resident_megabytes(server: Server) -> int:
    return round(sum(process.memory_info().rss for process in server.processes()) / 1e6)


def peak_megabytes(server: Server) -> int:
    """The sum of the processes' own peaks, as the kernel recorded them: no sample can miss one."""
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in server.processes()]
    kibibytes = sum(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)
    return round(kibibytes * 1024 / 1e6)


def count(server: Server, name: str, **labels: str) -> int:
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return round(sum(sample.value for sample in samples if labels.items() <= sample.labels.items()))
