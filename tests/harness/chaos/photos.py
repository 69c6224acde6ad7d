"""32 clients send 50-megapixel photos and bombs, while one more sends a small picture."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop

from tests.harness.chaos.watching import Watch, count, peak_megabytes, resident_megabytes
from tests.harness.files import header_bombs, phone_photos, picture, saved, transparent_png
from tests.harness.server import Server, serve
from tests.harness.wire import Wire

CLIENTS = 32

Statuses = dict[str, dict[int, int]]  # For each kind of file.


@dataclass(frozen=True)
class Outcome:
    megabytes_sent: dict[str, float]
    statuses: Statuses
    worker_restarts: int
    failed_probes: int
    slowest_probe: str
    peak_megabytes: int
    megabytes_before_and_after: tuple[int, int]


def run(model: Path, seconds: float, flags: Sequence[str] = ()) -> Outcome:
    photos = phone_photos()
    files = {f"{kind} photo": file for kind, file in photos.items()}
    files |= {f"{kind} bomb": file for kind, file in header_bombs().items()}
    files["JSON bomb"] = b"[" + b"[]," * 20_000_000 + b"[]]"
    # Both pass the pixel limit. The first is about the largest that the decoding budget admits.
    files["76-megapixel transparent PNG"] = transparent_png(8_700)
    files["119-megapixel transparent PNG"] = transparent_png(10_900)
    with serve(model, *flags) as server:
        watch, before = Watch(server), resident_megabytes(server)
        return Outcome(
            megabytes_sent={kind: round(len(file) / 1e6, 1) for kind, file in photos.items()},
            statuses=uvloop.run(bombard(server, files, watch, seconds)),
            worker_restarts=count(server, "demur_worker_restarts_total"),
            failed_probes=watch.failed_probes,
            slowest_probe=f"{watch.slowest_probe:.3f} s",
            peak_megabytes=peak_megabytes(server),
            megabytes_before_and_after=(before, resident_megabytes(server)),
        )


async def bombard(
    server: Server, files: Mapping[str, bytes], watch: Watch, seconds: float
) -> Statuses:
    seen: defaultdict[str, Counter[int]] = defaultdict(Counter)
    end = time.monotonic() + seconds

    async def send(choices: Mapping[str, bytes], seed: int) -> None:
        chance = random.Random(seed)
        with Wire(server.port) as wire:
            while time.monotonic() < end:
                kind = chance.choice(list(choices))
                seen[kind][(await wire.ask("/predict", choices[kind])).status] += 1
                await asyncio.sleep(chance.uniform(0, 0.5))

    bystander = send({"small picture": saved(picture((96, 64), 0), "PNG")}, 0)
    await asyncio.gather(watch.until(end), bystander, *(send(files, n) for n in range(CLIENTS)))
    return {kind: dict(sorted(statuses.items())) for kind, statuses in sorted(seen.items())}
