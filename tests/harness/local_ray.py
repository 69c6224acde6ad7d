"""A Ray instance of the tests' own, which stays on loopback and calls nobody."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.conftest import ROOT

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes Ray take 127.0.0.1 and not look for a route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Or a busy machine would have it kill replicas.
    "RAY_worker_niceness": "0",  # Or it would starve them.
}
# Unless a cluster file names the provider, Ray asks the clouds' metadata services who it is,
# even with usage statistics off.
CLUSTER_FILE = ("ray_bootstrap_config.yaml", "provider: {type: local}\n")


@contextmanager
def local_ray(config):
    """Does `serve run` on a config. Gives the driver and the URL, before any replica is up."""
    up = [name for name, interface in psutil.net_if_stats().items() if interface.isup]
    assert up == ["lo"], "Replicas listen on every interface, so loopback must be the only one."
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory(prefix="ray") as home:  # Short, for the paths of Ray's sockets.
        Path(home, CLUSTER_FILE[0]).write_text(CLUSTER_FILE[1])
        config_file = Path(home, "serve.yaml")
        config_file.write_text(
            json.dumps(config | {"http_options": {"host": "127.0.0.1", "port": port}})
        )
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        environment |= ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", __name__, config_file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen(command, cwd=ROOT, env=environment, **pipes) as driver:
            try:
                assert b"deployed\n" in iter(driver.stdout.readline, b""), "Ray did not start"
                yield driver, f"http://127.0.0.1:{port}"
            finally:
                _end(driver)


def _end(driver):
    processes = [driver, *driver.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _drive(config_file):
    import ray
    from ray.serve.scripts import cli

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # Given, so not detected: that too can ask a metadata service.
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    cli(["run", "--non-blocking", config_file], standalone_mode=False)
    print("deployed", flush=True)
    sys.stdin.read()  # So it also ends when the tests are killed.


if __name__ == "__main__":
    _drive(sys.argv[1])
