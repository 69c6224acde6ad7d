"""A real PostgreSQL server in a folder of its own, reached by a Unix socket only."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

_FOUND = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
INITDB = next((Path(path).resolve() for path in _FOUND if path), None)
_USER = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.


class Postgres:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._numbers = count()

    def run(self, program: str, *arguments: str) -> None:
        assert INITDB
        command, data = (
            [str(INITDB.with_name(program)), *arguments],
            {"PGDATA": f"{self._folder}/data"},
        )
        subprocess.check_call(
            command, user=_USER, cwd=self._folder, env=data, stdout=subprocess.DEVNULL
        )

    def start(self) -> None:
        self.run("pg_ctl", "start", "-l", "log", "-o", f"-k {self._folder} -h '' -F")

    def stop(self) -> None:
        self.run("pg_ctl", "stop", "-m", "immediate")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """As a frozen machine: connections stay open, and nothing answers."""
        main = psutil.Process(int(Path(self._folder, "data/postmaster.pid").read_text().split()[0]))
        main.suspend()
        processes = [main, *main.children()]
        try:
            _each(psutil.Process.suspend, processes)
            yield
        finally:
            _each(psutil.Process.resume, processes)

    def new_database(self) -> str:
        name = f"labels{next(self._numbers)}"
        self.run("createdb", "-h", self._folder, "-U", "demur", name)
        return f"postgresql://demur@/{name}?host={self._folder}"


def _each(action: Callable[[psutil.Process], None], processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


@contextmanager
def postgres(parent: Path | None = None) -> Iterator[Postgres]:
    with TemporaryDirectory(dir=parent) as folder:
        if _USER:
            shutil.chown(folder, _USER)
        server = Postgres(folder)
        server.run("initdb", "-U", "demur", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        server.start()
        try:
            yield server
        finally:
            server.stop()
