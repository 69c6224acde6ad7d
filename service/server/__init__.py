"""`demur serve`: a supervisor, and workers that run the app under uvicorn."""

import socket
from collections.abc import Sequence

from service.capture.keeper import check_capture_folder
from service.core.bundle import read_bundle
from service.core.errors import DemurError
from service.core.flags import run_command
from service.monitoring.sharing import shared_between_workers
from service.runtime.logs import configure_logging
from service.server.supervisor import Supervisor
from service.settings import Settings


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur serve", Settings, serve, argv)


def serve(settings: Settings) -> None:
    configure_logging(settings.log_level)
    check_capture_folder(settings)
    with _listen(settings.host, settings.port) as listener, shared_between_workers():
        Supervisor(settings, listener, read_bundle(settings.model)).run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise DemurError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
