"""`demur serve`: takes the signals, listens, and runs a pool of workers until it is stopped.

A signal may come at any moment, so whatever is slow to import is imported once they are taken.
"""

import socket
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from demur.errors import DemurError
from demur.service.server.descriptors import raise_descriptor_limit
from demur.service.server.signals import Signals, taking_signals

if TYPE_CHECKING:
    from demur.service.settings import Settings


def main(argv: Sequence[str] | None = None) -> None:
    with taking_signals() as signals:
        from demur.service.settings import Settings
        from demur.terminal import run_command

        run_command("demur serve", Settings, partial(serve, signals=signals), argv)


def serve(settings: "Settings", signals: Signals) -> None:
    from demur.service.monitoring.sharing import MetricsFolder
    from demur.service.repository import model_folders
    from demur.service.review.capture import check_capture_folder
    from demur.service.runtime.logs import configure_logging
    from demur.service.server.pool import WorkerPool

    configure_logging(settings.log_level)
    raise_descriptor_limit()
    check_capture_folder(settings, model_folders(settings))
    with _listen(settings.host, settings.port) as listener, MetricsFolder() as metrics:
        WorkerPool(settings, listener, metrics, signals).run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise DemurError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
