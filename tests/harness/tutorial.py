"""Follows a tutorial: runs each command of its `console` blocks in one shell, as a reader would."""

import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Timer
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TUTORIALS = ("sort-photographs", "inspect-parts", "keep-a-promise")

_DONE = "The command ended with status "


class Step(NamedTuple):
    command: str
    shown: list[str]  # The lines of output on the page.


class Shell(NamedTuple):
    run: Callable[[str], str]
    url: str


def steps(tutorial: str) -> list[Step]:
    page = (ROOT / "docs" / f"{tutorial}.md").read_text(encoding="utf-8")
    blocks = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    found = re.split(r"^\$ ", re.sub(r" *\\\n *", " ", blocks), flags=re.MULTILINE)[1:]
    return [Step(lines[0], lines[1:]) for lines in map(str.splitlines, found)]


@contextmanager
def shell(folder: Path, seconds: float) -> Iterator[Shell]:
    """In place of a checkout, with a free port for 8000. All of it is killed after `seconds`."""
    (folder / "examples").symlink_to(ROOT / "examples")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-o", "pipefail"],
        cwd=folder,
        env=os.environ | {"PATH": path, "DEMUR_PORT": str(port), "no_proxy": "127.0.0.1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
    ) as bash:

        def run(command: str) -> str:
            assert bash.stdin
            assert bash.stdout
            command = command.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
            print(f"{command}\nprintf '\\n{_DONE}%s\\n' $?", file=bash.stdin, flush=True)
            output = ""
            for line in bash.stdout:
                if line == f"{_DONE}0\n":
                    return output
                output += line
                if line.startswith(_DONE):
                    break
            raise RuntimeError(f"{command}\n{output}")

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)

        (timer := Timer(seconds, kill)).start()
        try:
            yield Shell(run, f"http://127.0.0.1:{port}")
        finally:
            timer.cancel()
            kill()
