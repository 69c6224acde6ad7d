"""Requests through nginx with upstream keep-alive, in bursts with pauses of up to ten seconds.

A pause for each client would never leave an upstream connection idle, so all pause together. Half
of the pauses end within milliseconds of five seconds, the keep-alive that many servers have.
"""

import argparse
import asyncio
import random
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.harness.nginx import FLAGS, nginx
from tests.harness.server import serve
from tests.harness.wire import Wire

BURSTS, CLIENTS, EACH = 100, 25, 4


async def send(port: int, image: bytes) -> Counter[int]:
    chance, statuses = random.Random(0), Counter[int]()

    async def client(wire: Wire) -> None:
        for _ in range(EACH):
            status = (await wire.ask("/vision/predict", image)).status
            statuses[status] += 1

    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(port)) for _ in range(CLIENTS)]
        for _ in range(BURSTS):
            await asyncio.gather(*map(client, wires))
            await asyncio.sleep(chance.choice([chance.uniform(0, 10), chance.uniform(4.98, 5)]))
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `demur serve`.")
    _, flags = parser.parse_known_args()
    with serve(Path("mnist"), *FLAGS, *flags) as server, nginx(server.port) as port:
        print(dict(asyncio.run(send(port, Path("examples/seven.png").read_bytes()))))


if __name__ == "__main__":
    main()
