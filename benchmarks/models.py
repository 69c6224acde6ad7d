"""Several models in one service, and deadlines: memory, rate, fairness and reloads.

Each model is a copy of one bundle. Copies share their backbone and nothing else, as products do.
"""

import argparse
import asyncio
import os
import shutil
import signal
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.scoring import print_figures
from benchmarks.speed.load import wrk
from tests.harness.server import Server, serve

ROUNDS = 3


class Reply(NamedTuple):
    status: int
    seconds: float


class Client:
    """With next to no work of its own, since it shares the cores with the service."""

    def __init__(self, server: Server, image: bytes) -> None:
        self._port, self._image = server.port, image
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str) -> Reply:
        started = time.perf_counter()
        reader, writer = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port)
        )
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(self._image)}\r\n\r\n"
        writer.write(head.encode() + self._image)
        reply = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(reply.partition(b"content-length: ")[2].split()[0]))
        writer.close() if b"connection: close" in reply else self._idle.append((reader, writer))
        return Reply(int(reply.split()[1]), time.perf_counter() - started)

    async def poisson(self, path: str, rate: float, seconds: float) -> list[Reply]:
        """Requests that come at random, whatever becomes of the earlier ones."""
        random, due, tasks = Random(0), time.perf_counter(), []
        end = due + seconds
        while (due := due + random.expovariate(rate)) < end:
            await asyncio.sleep(due - time.perf_counter())
            tasks.append(asyncio.create_task(self.post(path)))
        return await asyncio.gather(*tasks)

    async def in_turn(self, path: str, count: int, pause: float) -> list[Reply]:
        replies = []
        for _ in range(count):
            await asyncio.sleep(pause)
            replies.append(await self.post(path))
        return replies


def copy(bundle: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(bundle, folder, copy_function=os.link)


@contextmanager
def serving(bundle: Path, count: int) -> Iterator[tuple[Server, Path]]:
    with TemporaryDirectory(dir=bundle.parent) as name:
        for number in range(count):
            copy(bundle, Path(name, str(number)))
        with serve(Path(name), flag="--models") as server:
            yield server, Path(name)


def rate(server: Server, image: bytes, models: int, seconds: int) -> float:
    requests = [
        server.client.build_request("POST", f"/models/{n}/predict", content=image)
        for n in range(models)
    ]
    scores = [server.client.send(request).json()["ood_score"] for request in requests]
    reading = wrk(requests, scores, 16, seconds)
    assert not reading.wrong
    return reading.rate


def megabytes(server: Server) -> float:
    return float(sum(process.memory_full_info().pss for process in server.processes()) / 1e6)


def milliseconds(replies: Sequence[Reply]) -> str:
    p50, p99, most = 1000 * np.quantile([each.seconds for each in replies], [0.5, 0.99, 1])
    return f"median {p50:.0f} ms, p99 {p99:.0f} ms, slowest {most:.0f} ms"


def memory(bundle: Path, image: bytes) -> dict[str, str]:
    """After every model has answered under load, and has explained an answer."""
    found = {}
    for count in (1, 20):
        with serving(bundle, count) as (server, _):
            rate(server, image, count, 8)
            for number in range(count):
                server.client.post(
                    f"/models/{number}/predict?explain=true", content=image
                ).raise_for_status()
            found[count] = megabytes(server), server.seconds_to_ready
    figures = {f"{n} served": f"{mb:,.0f} MB, ready in {s:.0f} s" for n, (mb, s) in found.items()}
    return figures | {"ratio": f"{found[20][0] / found[1][0]:.2f}"}


def even_load(bundle: Path, image: bytes) -> dict[str, str]:
    with serving(bundle, 1) as (one, _), serving(bundle, 4) as (four, _):
        rounds = [(rate(one, image, 1, 6), rate(four, image, 4, 6)) for _ in range(ROUNDS)]
    alone, together = map(statistics.median, zip(*rounds, strict=True))
    return {
        "a second": f"{alone:.1f} on one, {together:.1f} on four",
        "ratio": f"{together / alone:.2f}",
    }


async def deadlines(server: Server, image: bytes) -> dict[str, str]:
    """Each round measures the idle latency and the capacity anew, as the machine's pace varies."""
    client, path, seconds, figures = Client(server, image), "/models/0/predict", 12, {}
    for number in range(1, ROUNDS + 1):
        idle = statistics.median(each.seconds for each in await client.in_turn(path, 40, 0.13))
        capacity, deadline = rate(server, image, 1, 6), 3 * idle
        await asyncio.sleep(1)
        replies = await client.poisson(
            f"{path}?deadline_ms={1000 * deadline}", 2 * capacity, seconds
        )
        in_time = sum(each.status == 200 and each.seconds <= deadline for each in replies) / seconds
        prompt = np.mean([each.seconds <= deadline + 0.01 for each in replies])
        figures[f"round {number}"] = (
            f"idle {1000 * idle:.0f} ms; {in_time:.1f} verdicts a second in time, "
            f"{in_time / capacity:.0%} of capacity; {prompt:.2%} of {len(replies):,} replies "
            f"within 10 ms more; refusals: {milliseconds([r for r in replies if r.status != 200])}"
        )
    return figures


async def flood(server: Server, image: bytes) -> dict[str, str]:
    client, other = Client(server, image), "/models/1/predict"
    idle, capacity = await client.in_turn(other, 40, 0.05), rate(server, image, 1, 5)
    flooding = asyncio.create_task(client.poisson("/models/0/predict", 3 * capacity, 36))
    await asyncio.sleep(3)
    usual, figures = statistics.median(each.seconds for each in idle), {"idle": milliseconds(idle)}
    for how, replies in {
        "one at a time": await client.in_turn(other, 100, 0.1),
        "at random": await client.poisson(other, capacity / 10, 15),
    }.items():
        prompt = sum(each.status == 200 and each.seconds <= 3 * usual for each in replies)
        figures[how] = (
            f"{milliseconds(replies)}; {dict(Counter(each.status for each in replies))}, "
            f"{prompt} within three idle latencies"
        )
    return figures | {"the flood": str(dict(Counter(each.status for each in await flooding)))}


async def reloads(server: Server, image: bytes, bundle: Path, folder: Path) -> dict[str, str]:
    """Each replaces one model, drops another and adds a third."""
    client, statuses, before = Client(server, image), Counter[int](), megabytes(server)

    async def load(name: str) -> None:
        while True:
            [reply] = await client.in_turn(f"/models/{name}/predict", 1, 0.1)
            statuses[reply.status] += 1

    def reload(number: int) -> None:
        copy(bundle, folder / "1")
        (folder / str(number + 2)).rename(folder / str(number + 3))
        server.process.send_signal(signal.SIGHUP)
        while server.client.get(f"/models/{number + 3}").status_code == 404:
            time.sleep(0.05)

    clients, started = [asyncio.create_task(load(name)) for name in "0011"], time.perf_counter()
    for number in range(100):
        await asyncio.to_thread(reload, number)
    for task in clients:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    return {
        "100 reloads": f"{time.perf_counter() - started:.0f} s, with the statuses {dict(statuses)}",
        "memory": f"{before:,.0f} MB before, and {megabytes(server):,.0f} MB after",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument(
        "trials", nargs="+", choices=["memory", "rate", "deadlines", "flood", "reloads"]
    )
    arguments = parser.parse_args()
    bundle, image = arguments.bundle, arguments.image.read_bytes()
    for trial in arguments.trials:
        print(f"\n{trial}")
        if trial in ("memory", "rate"):
            print_figures((memory if trial == "memory" else even_load)(bundle, image))
            continue
        with serving(bundle, 3) as (server, folder):
            if trial == "reloads":
                print_figures(asyncio.run(reloads(server, image, bundle, folder)))
            else:
                print_figures(
                    asyncio.run((flood if trial == "flood" else deadlines)(server, image))
                )


if __name__ == "__main__":
    main()
