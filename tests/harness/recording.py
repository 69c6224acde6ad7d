"""A trial of `--record` under load: every answer that a client got must be in it exactly once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path

import httpx2

from demur.decisions.search import Query, RecordReader
from tests.harness.server import Server, until


@dataclass
class RecordTrial:
    server: Server
    image: bytes
    answered: set[str] = field(default_factory=set)  # Parts.
    statuses: Counter[int] = field(default_factory=Counter)

    @contextmanager
    def running(self, clients: int) -> Iterator[None]:
        stop = threading.Event()
        threads = [threading.Thread(target=self._send, args=(n, stop)) for n in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def wait_for_answers(self, more: int) -> None:
        wanted = len(self.answered) + more
        until(lambda: len(self.answered) >= wanted)

    def miscounted(self, record: Path) -> list[str]:
        """The answered parts that the record lacks, or has twice, or also has as refused."""
        entries = Counter(entry.decision.part for entry in RecordReader(record).find(Query()))
        passed = {e.decision.part for e in RecordReader(record).find(Query(verdict="passed"))}
        return [part for part in self.answered if entries[part] != 1 or part not in passed]

    def _send(self, client: int, stop: threading.Event) -> None:
        """Singles and batches in turn, each on a new connection, and so to any worker."""
        closing = {"connection": "close"}
        with httpx2.Client(
            base_url=self.server.url, headers=closing, timeout=90, trust_env=False
        ) as http:
            for number in takewhile(lambda _: not stop.is_set(), count()):
                parts = [f"{client}-{number}-{n}" for n in range(1 + 2 * (number % 2))]
                route, files = (
                    "/predict" + "/batch" * (number % 2),
                    [("a", self.image)] * len(parts),
                )
                with suppress(httpx2.TransportError):
                    reply = http.post(route, params={"part": parts}, files=files)
                    self.statuses[reply.status_code] += 1
                    self.answered.update(parts * reply.is_success)
