"""Finds the server's peak throughput, and then offers it ten times as much."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import uvloop

from tests.harness.chaos.watching import Watch
from tests.harness.files import picture, saved
from tests.harness.server import Server, serve
from tests.harness.wire import LOST, Wire

FACTOR = 10
_PEAK_CONNECTIONS = (8, 32, 64)
_INSISTENT_CLIENTS = 512
_MOST_CONNECTIONS = 900  # Below the usual limit on open files.
_SETTLING = 0.2  # The share of a phase that its throughput leaves out.


@dataclass(frozen=True)
class Outcome:
    peak: str
    at_ten_times_the_peak: str
    with_512_clients_retrying: str
    failed_probes: int
    slowest_probe: str


@dataclass
class Phase:
    """Some seconds of load, and each reply's status, latency and time of arrival."""

    port: int
    file: bytes
    seconds: float
    start: float = field(default_factory=time.monotonic)
    replies: list[tuple[int, float, float]] = field(default_factory=list)

    @property
    def end(self) -> float:
        return self.start + self.seconds

    async def request(self, wire: Wire) -> None:
        sent = time.monotonic()
        try:
            status = (await wire.ask("/predict?top_k=5", self.file)).status
        except LOST:
            status = 0
            wire.close()
        now = time.monotonic()
        self.replies.append((status, now - sent, now))

    def rate(self, status: int | None = None) -> float:
        """Replies a second, once the queue has filled and before it drains."""
        settled = self.start + _SETTLING * self.seconds
        times = [at for code, _, at in self.replies if status in (None, code)]
        return sum(settled <= at < self.end for at in times) / (self.end - settled)

    def describe(self, peak: float) -> str:
        parts = [
            f"offered {self.rate():.0f}/s ({self.rate() / peak:.1f}×)",
            f"answered {self.rate(200):.1f}/s ({self.rate(200) / peak:.0%} of the peak)",
        ]
        for status, number in sorted(Counter(code for code, _, _ in self.replies).items()):
            latencies = [seconds for code, seconds, _ in self.replies if code == status]
            parts.append(
                f"{number:,} × {status or 'lost'} (median {np.median(latencies):.3f} s, "
                f"longest {max(latencies):.3f} s)"
            )
        return "; ".join(parts)


def run(model: Path, seconds: float, flags: Sequence[str] = ()) -> Outcome:
    with serve(model, *flags) as server:
        size = server.client.get("/model").json()["input"]
        image = picture((round(size["width"] * 2.2), round(size["height"] * 1.7)), 0, grain=24)
        return uvloop.run(_measure(server, saved(image, "JPEG", quality=85), seconds))


async def _measure(server: Server, file: bytes, seconds: float) -> Outcome:
    """The peak is the best of several loads, before the overload and again after it."""
    watch = Watch(server)

    async def closed(connections: int) -> float:
        return (await closed_loop(Phase(server.port, file, seconds / 3), connections)).rate(200)

    rates = {connections: await closed(connections) for connections in _PEAK_CONNECTIONS}
    best = max(rates, key=rates.__getitem__)
    flood = Phase(server.port, file, seconds)
    await asyncio.gather(open_loop(flood, FACTOR * rates[best]), watch.until(flood.end))
    siege = Phase(server.port, file, seconds)
    await asyncio.gather(closed_loop(siege, _INSISTENT_CLIENTS), watch.until(siege.end))
    again = await closed(best)
    peak = max(rates[best], again)
    return Outcome(
        peak=f"{peak:.1f}/s, at {best} connections ({rates[best]:.1f} before, {again:.1f} after)",
        at_ten_times_the_peak=flood.describe(peak),
        with_512_clients_retrying=siege.describe(peak),
        failed_probes=watch.failed_probes,
        slowest_probe=f"{watch.slowest_probe:.3f} s",
    )


async def closed_loop(phase: Phase, connections: int) -> Phase:
    async def send_until_the_end() -> None:
        with Wire(phase.port) as wire:
            while time.monotonic() < phase.end:
                await phase.request(wire)

    await asyncio.gather(*(send_until_the_end() for _ in range(connections)))
    return phase


async def open_loop(phase: Phase, rate: float) -> None:
    """Poisson arrivals, whatever the replies. One that finds no free connection is not sent."""
    free = [Wire(phase.port) for _ in range(_MOST_CONNECTIONS)]
    generator, last = np.random.default_rng(0), phase.start

    async def arrive(wire: Wire) -> None:
        await phase.request(wire)
        free.append(wire)

    async with asyncio.TaskGroup() as tasks:
        while (now := time.monotonic()) < phase.end:
            for _ in range(min(generator.poisson(rate * (now - last)), len(free))):
                tasks.create_task(arrive(free.pop()))
            last = now
            await asyncio.sleep(0.01)
    for wire in free:
        wire.close()
