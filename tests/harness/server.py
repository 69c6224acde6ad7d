"""A real `demur serve` process on a free loopback port, for benchmarks and tests."""

import base64
import io
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx2
import psutil
from PIL import Image

from demur.tensors import Pixels


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    client: httpx2.Client
    log: Path
    seconds_to_ready: float

    @property
    def url(self) -> str:
        return str(self.client.base_url).rstrip("/")

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def workers(self) -> list[psutil.Process]:
        """Those that live, serving or still starting."""
        found = []
        for process in self.processes()[1:]:
            with suppress(psutil.NoSuchProcess):
                if "--multiprocessing-fork" in process.cmdline():
                    found.append(process)
        return found

    def answers(self, files: Sequence[bytes], batch: int = 100) -> list[dict[str, Any]]:
        results = []
        for start in range(0, len(files), batch):
            images = [base64.b64encode(file).decode() for file in files[start : start + batch]]
            response = self.client.post("/predict/batch", json={"images": images})
            results += response.raise_for_status().json()["results"]
        return results


@contextmanager
def serve(
    model: Path,
    *flags: str,
    flag: str = "--model",
    launcher: Sequence[str] = (),
    while_starting: Callable[[psutil.Process], object] = lambda _: None,
) -> Iterator[Server]:
    """`launcher` goes before the command, and must end in an `exec` of it, as `env` does."""
    command = [sys.executable, "-m", "demur", "serve", flag, str(model), "--port", "0", *flags]
    with TemporaryDirectory() as folder, (log := Path(folder) / "log").open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen([*launcher, *command], stdout=output, stderr=output)
        try:
            url = _url(process, log, while_starting)
            with httpx2.Client(base_url=url, timeout=300, trust_env=False) as client:
                _wait_until_ready(client, log)
                yield Server(process, client, log, time.perf_counter() - started)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()


def until(condition: Callable[[], object]) -> None:
    give_up_at = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.05)


def png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def _url(
    process: subprocess.Popen[bytes], log: Path, meanwhile: Callable[[psutil.Process], object]
) -> str:
    deadline = time.monotonic() + 120
    while not (found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start:\n{log.read_text()}")
        meanwhile(psutil.Process(process.pid))
        time.sleep(0.02)
    return found[0]


def _wait_until_ready(client: httpx2.Client, log: Path) -> None:
    try:
        client.get("/readyz").raise_for_status()
    except httpx2.HTTPError as error:
        raise RuntimeError(f"The server did not start:\n{log.read_text()}") from error
