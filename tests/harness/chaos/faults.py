"""Checked traffic and probes, while the machine under the service misbehaves in a seeded order."""

import asyncio
import random
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import uvloop

from demur.service.server.descriptors import raise_descriptor_limit
from tests.harness.chaos.clients import Client
from tests.harness.chaos.models import Models
from tests.harness.server import Server, serve
from tests.harness.wire import LOST, Wire

KILLED = "lost with a killed worker"

_SEED = 0
_WORKERS = 2
_DESCRIPTORS = 1024  # The hard limit too, so that the service cannot raise it.
_IDLE_CONNECTIONS = 1150 * _WORKERS
_PROBES = ("/healthz", "/readyz", "/metrics")
_PATIENCE = 30  # Seconds, after which a request counts as unanswered.
_BETWEEN_FAULTS = 4  # Seconds on average, in all but a short run. A fault lasts up to 3 times that.


@dataclass(frozen=True)
class Outcome:
    faults: dict[str, int]
    images: dict[str, int]
    batches: dict[str, int]
    probes: dict[str, int]
    slowest_probe: str
    most_descriptors_in_a_worker: int
    logged_tracebacks: int
    exited: bool
    status_after_sigterm: int


def on_a_small_machine(temp: Path) -> list[str]:
    """A launcher. `temp` is 4 MiB of memory that only the server sees, so no real disk fills."""
    script = f'mount -t tmpfs -o size=4m none "$TMPDIR" && ulimit -n {_DESCRIPTORS} && exec "$@"'
    return [
        "env",
        f"TMPDIR={temp}",
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        script,
        "-",
    ]


def can_run() -> bool:
    with TemporaryDirectory() as temp:
        return not subprocess.run([*on_a_small_machine(Path(temp)), "true"]).returncode


def run(model: Path, seconds: float, flags: Sequence[str] = ()) -> Outcome:
    raise_descriptor_limit()
    with TemporaryDirectory() as folder:
        models, temp = Models(model, Path(folder) / "bundle"), Path(folder) / "temp"
        temp.mkdir()
        flags = ["--workers", str(_WORKERS), *flags]
        with serve(models.folder, *flags, launcher=on_a_small_machine(temp)) as server:
            machine = Machine(server, models, Path(f"/proc/{server.process.pid}/root{temp}"))
            traffic = Traffic(server.port, models, machine)
            uvloop.run(traffic.during(machine.misbehave(seconds)))
            exited = server.process.poll() is not None
            server.process.terminate()
            return Outcome(
                faults=dict(sorted(machine.faults.items())),
                images=dict(traffic.images),
                batches=dict(traffic.batches),
                probes=dict(traffic.probes),
                slowest_probe=f"{traffic.slowest_probe:.3f} s",
                most_descriptors_in_a_worker=machine.most_descriptors,
                logged_tracebacks=server.log.read_text().count("Traceback"),
                exited=exited,
                status_after_sigterm=server.process.wait(120),
            )


class Machine:
    """Faults overlap, so a worker may have to start while the folder is full or gone."""

    def __init__(self, server: Server, models: Models, temp: Path) -> None:
        self._server = server
        self._models = models
        self._temp = temp
        self._chance = random.Random(_SEED)
        self._reloading = asyncio.Lock()
        self.faults = Counter[str]()
        self.last_kill = 0.0
        self.most_descriptors = 0

    async def misbehave(self, seconds: float) -> None:
        """In rounds of every kind of fault, each round in another order."""
        kinds = [self.kill, self.delete_temp, self.fill_temp, self.hold_connections, self.reload]
        rounds = max(1, round(seconds / (_BETWEEN_FAULTS * len(kinds))))
        interval = seconds / (rounds * len(kinds))
        async with asyncio.TaskGroup() as lasting:
            for _ in range(rounds):
                for fault in self._chance.sample(kinds, len(kinds)):
                    if self._server.process.poll() is not None:
                        return
                    lasting.create_task(fault(self._chance.uniform(1, 3) * interval))
                    self.faults[fault.__name__] += 1
                    await asyncio.sleep(interval)

    async def kill(self, _: float) -> None:
        """The oldest worker."""
        for worker in sorted(self._server.workers(), key=psutil.Process.create_time)[:1]:
            worker.kill()
            self.last_kill = time.monotonic()

    async def delete_temp(self, _: float) -> None:
        for path in self._temp.glob("demur-*"):
            shutil.rmtree(path, ignore_errors=True)

    async def fill_temp(self, seconds: float) -> None:
        """And keep it full, whatever is freed."""
        ballast, end = self._temp / f"ballast-{time.monotonic()}", time.monotonic() + seconds
        with ballast.open("wb", buffering=0) as file:
            while time.monotonic() < end:
                with suppress(OSError):
                    file.write(bytes(4 * 2**20))
                await asyncio.sleep(0.1)
        ballast.unlink()

    async def hold_connections(self, seconds: float) -> None:
        """More than the workers have descriptors for."""
        with ExitStack() as stack:
            wires = [stack.enter_context(Wire(self._server.port)) for _ in range(_IDLE_CONNECTIONS)]
            for wire in wires:
                with suppress(*LOST):
                    await wire.send(b"")
            await asyncio.sleep(seconds)
            with suppress(psutil.NoSuchProcess):
                held = [worker.num_fds() for worker in self._server.workers()]
                self.most_descriptors = max([self.most_descriptors, *held])

    async def reload(self, _: float) -> None:
        async with self._reloading:
            await asyncio.to_thread(self._models.reload, self._server, self.faults["reload"] - 1)


class Traffic:
    """Paced, so that it leaves the machine to the faults."""

    def __init__(self, port: int, models: Models, machine: Machine) -> None:
        self._port = port
        self._models = models
        self._machine = machine
        self._over = False
        self.images, self.batches, self.probes = Counter[str](), Counter[str](), Counter[str]()
        self.slowest_probe = 0.0

    async def during(self, faults: Awaitable[None]) -> None:
        async with asyncio.TaskGroup() as clients:
            for seed in range(4):
                clients.create_task(self._send(Client.good, self.images, seed, pause=0.1))
            clients.create_task(self._send(Client.good_batch, self.batches, 4, pause=0.5))
            clients.create_task(self._probe())
            await faults
            self._over = True

    async def _send(
        self, kind: Callable[[Client], Awaitable[str]], seen: Counter[str], seed: int, pause: float
    ) -> None:
        with Wire(self._port) as wire:
            client, open_at = Client(wire, self._models, seed), time.monotonic()
            while not self._over:
                seen[await self._attempt(kind(client), wire, open_at)] += 1
                open_at = time.monotonic()
                await asyncio.sleep(pause)

    async def _probe(self) -> None:
        """Each on a new connection, as a kubelet's are."""
        while not self._over:
            for path in _PROBES:
                with Wire(self._port) as wire:
                    started = time.monotonic()
                    self.probes[await self._attempt(_status(wire, path), wire, started)] += 1
                self.slowest_probe = max(self.slowest_probe, time.monotonic() - started)
                await asyncio.sleep(0.1)

    async def _attempt(self, request: Awaitable[str], wire: Wire, open_at: float) -> str:
        try:
            return await asyncio.wait_for(request, _PATIENCE)
        except TimeoutError:
            outcome = "UNANSWERED"
        except LOST:  # A process takes a moment to die.
            outcome = KILLED if self._machine.last_kill > open_at - 0.1 else "LOST"
        wire.close()
        return outcome


async def _status(wire: Wire, path: str) -> str:
    return str((await wire.ask(path)).status)
