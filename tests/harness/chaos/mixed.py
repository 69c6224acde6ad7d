"""Good clients among broken, oversized, vanishing and stalled ones, while the model changes."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import uvloop

from tests.harness.chaos.clients import Client
from tests.harness.chaos.models import Models
from tests.harness.chaos.watching import Watch, count
from tests.harness.server import Server, serve
from tests.harness.wire import LOST, Wire

Behaviour = Callable[[Client], Awaitable[str]]

CROWD: dict[Behaviour, int] = {
    Client.good: 12,
    Client.good_batch: 2,
    Client.broken: 4,
    Client.oversized: 2,
    Client.vanishing: 4,
    Client.stalled: 4,
}
_PAUSE = 0.05  # Seconds between one client's requests.
_RELOADS = 60  # In a run, but at most one a second.


@dataclass(frozen=True)
class Outcome:
    good: dict[str, int]
    good_batch: dict[str, int]
    broken: dict[str, int]
    oversized: dict[str, int]
    vanishing: dict[str, int]
    stalled: dict[str, int]
    reloads: dict[str, int]
    status_500: int
    logged_tracebacks: int
    worker_restarts: int
    failed_probes: int
    median_megabytes_by_fifth: list[int]


def run(model: Path, seconds: float, flags: Sequence[str] = ()) -> Outcome:
    with TemporaryDirectory() as folder:
        models = Models(model, Path(folder) / "bundle")
        with serve(models.folder, *flags) as server:
            watch = Watch(server)
            seen = uvloop.run(_mingle(server, models, watch, seconds))
            fifths = [part for part in np.array_split(watch.megabytes, 5) if len(part)]
            return Outcome(
                **seen,
                reloads={
                    outcome: count(server, "demur_reloads_total", outcome=outcome)
                    for outcome in ("ok", "failed")
                },
                status_500=count(server, "demur_requests_total", status="500"),
                logged_tracebacks=server.log.read_text().count("Traceback"),
                worker_restarts=count(server, "demur_worker_restarts_total"),
                failed_probes=watch.failed_probes,
                median_megabytes_by_fifth=[round(statistics.median(part)) for part in fifths],
            )


async def _mingle(
    server: Server, models: Models, watch: Watch, seconds: float
) -> dict[str, dict[str, int]]:
    """The clients go on until the time is up and each kind of reload has been tried."""
    seen: dict[Behaviour, Counter[str]] = {behaviour: Counter() for behaviour in CROWD}
    end = time.monotonic() + seconds

    async def visit(behaviour: Behaviour, seed: int) -> None:
        with Wire(server.port) as wire:
            client = Client(wire, models, seed)
            while not reloading.done():
                try:
                    outcome = await behaviour(client)
                except LOST:
                    outcome = "connection lost"
                    wire.close()
                seen[behaviour][outcome] += 1
                await asyncio.sleep(_PAUSE)

    reloading = asyncio.create_task(_reload(server, models, end, max(1, seconds / _RELOADS)))
    crowd = [behaviour for behaviour, size in CROWD.items() for _ in range(size)]
    await asyncio.gather(reloading, watch.until(end), *map(visit, crowd, range(len(crowd))))
    return {behaviour.__name__: dict(sorted(tally.items())) for behaviour, tally in seen.items()}


async def _reload(server: Server, models: Models, end: float, interval: float) -> None:
    turn = 0
    while turn < 4 or time.monotonic() < end:
        await asyncio.sleep(interval)
        await asyncio.to_thread(models.reload, server, turn)
        turn += 1
        async with asyncio.timeout(120):
            while await asyncio.to_thread(count, server, "demur_reloads_total") < turn:
                await asyncio.sleep(0.1)
