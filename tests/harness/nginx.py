"""A real nginx on a loopback port, set up as the manual says."""

import re
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.harness.server import until

NGINX = shutil.which("nginx")
FLAGS = ["--root-path", "/vision", "--trusted-proxies", "127.0.0.1"]  # For the service behind it.

_MANUAL = Path(__file__).parents[2] / "docs" / "serving.md"
_TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def nginx(upstream: int) -> Iterator[int]:
    """Gives its own port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port: int = free.getsockname()[1]
    [site] = re.findall(r"```nginx\n(.*?)```", _MANUAL.read_text(), re.DOTALL)
    site = site.replace(":8000;", f":{upstream};").replace(":8080;", f":{port};")
    with TemporaryDirectory() as folder:
        paths = "".join(f"{name}_temp_path {folder}/{name};" for name in _TEMPORARY)
        Path(folder, "nginx.conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid;"
            f"events {{ worker_connections 4096; }} http {{ access_log off; {paths} {site} }}"
        )
        command = [str(NGINX), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command) as process:
            try:
                until(lambda: _listens(port) or process.poll() is not None)
                yield port
            finally:
                process.kill()


def _listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
