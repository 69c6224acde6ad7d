"""What can befall the label store, and a trial of a real service under load through each."""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
import psycopg

from demur.data.labels import LabelStore
from demur.data.reviewed import read_verdicts
from tests.harness.postgres import Postgres
from tests.harness.server import Server, until

KEY = {"authorization": "Bearer reviewer"}
FLAGS = ["--audit-rate", "1", "--review-key", "reviewer"]

Fault = Callable[[], AbstractContextManager[object]]


@contextmanager
def locked(folder: Path, url: str | None) -> Iterator[None]:
    if url:
        with psycopg.connect(url) as connection:
            connection.execute("LOCK TABLE demur_captures")
            yield
    else:
        with closing(sqlite3.connect(folder / "labels.sqlite", timeout=60)) as file:
            file.execute("BEGIN EXCLUSIVE")
            yield


@contextmanager
def deleted(folder: Path, url: str | None) -> Iterator[None]:
    if url:
        with psycopg.connect(url) as connection:
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('demur'))")  # No deadlock.
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    else:
        (folder / "labels.sqlite").unlink()
    yield


@contextmanager
def stopped(postgres: Postgres) -> Iterator[None]:
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


@dataclass
class Trial:
    """Its clients send an image that the model takes for a 7, and label it as a 1."""

    server: Server
    image: bytes
    acknowledged: set[str] = field(default_factory=set)
    predictions: Counter[int | str] = field(default_factory=Counter)  # By status, or "cut off".
    scrapes: Counter[bool] = field(default_factory=Counter)  # By whether the alarm stood.
    causes: set[str] = field(default_factory=set)  # That scrapes gave for a stopped audit.
    slowest: dict[str, float] = field(default_factory=dict)  # Seconds, by route.

    @contextmanager
    def running(self, clients: int, pause: float) -> Iterator[None]:
        """Under load, from when the alarm stands."""
        stop = threading.Event()

        def repeat(step: Callable[[httpx2.Client], None]) -> threading.Thread:
            def run() -> None:
                closing_each = {"connection": "close"}  # So that they reach every worker.
                with httpx2.Client(
                    base_url=self.server.url, headers=closing_each, timeout=90, trust_env=False
                ) as client:
                    while not stop.wait(pause):
                        with suppress(httpx2.TransportError):
                            step(client)

            (thread := threading.Thread(target=run)).start()
            return thread

        threads = [repeat(step) for step in [self._predict] * clients + [self._label] * clients]
        try:
            self.wait_for_labels(30)
            time.sleep(1.5)  # Every worker has seen them.
            threads.append(repeat(self._scrape))
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def wait_for_labels(self, more: int) -> None:
        wanted = len(self.acknowledged) + more
        until(lambda: len(self.acknowledged) >= wanted)

    def kill_a_worker(self) -> None:
        """And wait until another has taken its place."""
        restarts = self._restarts()
        self.server.workers()[0].kill()
        until(lambda: self._restarts() > restarts)

    def lost(self, folder: Path, url: str | None) -> set[str]:
        """The acknowledged labels that the folder or the store lacks."""
        with closing(LabelStore(folder, url)) as store:
            store.open()
            stored = store.judged(None, False, (0, time.time() + 60), slice(0, 10**9))
        kept = {each.id for each in stored} & {each.id for each in read_verdicts(folder)}
        return self.acknowledged - kept

    def _restarts(self) -> float:
        with suppress(httpx2.TransportError):
            page = self.server.client.get("/metrics").text
            return float(page.partition("\ndemur_worker_restarts_total ")[2].split()[0])
        return 0

    def _ask(self, client: httpx2.Client, method: str, route: str, **more: Any) -> httpx2.Response:
        reply = client.request(method, route, **more)
        self.slowest[route] = max(self.slowest.get(route, 0), reply.elapsed.total_seconds())
        return reply

    def _predict(self, client: httpx2.Client) -> Any:
        try:
            reply = self._ask(client, "POST", "/predict", content=self.image)
        except httpx2.TransportError:
            self.predictions["cut off"] += 1
            raise
        self.predictions[reply.status_code] += 1
        return reply.json().get("capture_id")

    def _label(self, client: httpx2.Client) -> None:
        if capture_id := self._predict(client):
            body = {"capture_id": capture_id, "label": "1"}
            if self._ask(client, "POST", "/feedback", json=body, headers=KEY).is_success:
                self.acknowledged.add(capture_id)

    def _scrape(self, client: httpx2.Client) -> None:
        lines = self._ask(client, "GET", "/metrics").text.splitlines()
        self.scrapes['demur_promise_violated{promise="max_error"} 1.0' in lines] += 1
        stopping = (x for x in lines if x.startswith("demur_audit_stopped{") and x.endswith(" 1.0"))
        self.causes.update(line.split('"')[1] for line in stopping)
