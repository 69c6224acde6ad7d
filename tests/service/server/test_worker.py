import asyncio
import base64
import copy
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import psutil
import pytest

from demur.bundle.folder import write_bundle
from demur.inference.devices import available_cores
from demur.service.server.ipc import ConnectionBalancer, WorkerSetup
from demur.service.server.worker import Worker
from demur.service.settings import Settings
from tests.conftest import SHIPPED
from tests.harness.chaos.models import edited
from tests.harness.chaos.watching import count
from tests.harness.server import serve, until
from tests.harness.wire import Wire, head

pytestmark = pytest.mark.slow


def events(server):
    return [json.loads(line) for line in server.log.read_text().split("\n")[:-1]]


def workers(server):
    """Every worker that has served, oldest first."""
    serving = [event for event in events(server) if event["message"].startswith("Serving")]
    return list(dict.fromkeys(event["pid"] for event in serving))


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize(
    ("number", "to_all"),
    [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGKILL, False)],
    ids=["SIGTERM to the parent", "SIGTERM to all", "the parent is killed"],
)
def test_a_stop_finishes_accepted_requests_and_leaves_no_process(
    seven, number, to_all, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    async def stop_during_uploads(server, processes):
        with ExitStack() as stack:
            wires = [stack.enter_context(Wire(server.port)) for _ in range(8)]
            for wire in wires:
                await wire.ask("/healthz")  # Now a worker has accepted it.
                await wire.send(head("/predict", len(seven)), seven[:20])
            for process in processes if to_all else processes[:1]:
                process.send_signal(number)
            until(lambda: refuses_connections(server.port))
            await asyncio.sleep(1.3)  # Past the second that idle connections are given.
            for wire in wires:
                await wire.send(seven[20:])
            return [(await wire.reply()).json()["label"] for wire in wires]

    with serve(SHIPPED, "--workers", "2" if to_all else "1") as server:
        processes = server.processes()
        assert asyncio.run(stop_during_uploads(server, processes)) == ["7"] * 8
        assert server.process.wait(60) == (0 if number == signal.SIGTERM else -number)
        until(lambda: all(map(ended, processes)))
        assert {event["level"] for event in events(server)} == {"info"}


def test_a_bad_reload_keeps_the_old_model_even_for_a_replaced_worker(bundle, seven, tmp_path):
    folder, name = tmp_path / "bundle", 'new"\n<b>'
    write_bundle(folder, bundle, {})
    with serve(folder, "--workers", "1") as server:

        def served():
            return server.answers([seven])[0]["model"].rpartition("@")[0]

        write_bundle(folder, edited(bundle, name=name), {})
        for process in server.processes():  # As a closing terminal does.
            process.send_signal(signal.SIGHUP)
        until(lambda: count(server, "demur_reloads_total", outcome="ok") == 1)
        assert served() == name
        assert f"{name}@" in server.client.get("/model").json()["model"]

        write_bundle(folder, edited(bundle, classes=["0", "1"]), {})
        server.process.send_signal(signal.SIGHUP)
        until(lambda: count(server, "demur_reloads_total", outcome="failed") == 1)
        until(lambda: "does not describe its graph" in server.log.read_text())
        assert served() == name

        [worker] = workers(server)
        os.kill(worker, signal.SIGKILL)
        until(lambda: len(workers(server)) == 2)
        assert served() == name
        until(lambda: count(server, "demur_worker_restarts_total") == 1)
        assert f"Worker {worker} ended by signal 9" in server.log.read_text()

        assert count(server, "demur_recent_answers") == 3  # Two are the dead worker's.
        write_bundle(folder, edited(bundle, name=name), {})
        server.process.send_signal(signal.SIGHUP)
        until(lambda: count(server, "demur_reloads_total", outcome="ok") == 2)
        assert count(server, "demur_recent_answers") == 0


def test_a_worker_that_leaves_is_replaced_while_it_still_drains(seven):
    async def leave_during_an_upload(server):
        with Wire(server.port) as wire:
            await wire.ask("/healthz")
            await wire.send(head("/predict", len(seven)), seven[:20])
            os.kill(workers(server)[0], signal.SIGTERM)
            until(lambda: len(workers(server)) == 2)
            await wire.send(seven[20:])
            return (await wire.reply()).json()["label"]

    with serve(SHIPPED, "--workers", "1") as server:
        assert asyncio.run(leave_during_an_upload(server)) == "7"
        assert server.answers([seven])[0]["label"] == "7"


def test_a_light_model_does_not_compute_a_backlog_whose_clients_have_gone(seven):
    with serve(SHIPPED, "--workers", str(min(2, available_cores()))) as server:
        frozen = server.processes()[1:]
        for process in frozen:
            process.suspend()
        for _ in range(40):
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(head("/predict", len(seven)) + seven)
        for process in frozen:
            process.resume()
        until(lambda: count(server, "demur_requests_total", route="/predict") == 40)
        assert count(server, "demur_predictions_total") < 20


def test_a_frozen_worker_is_replaced(tmp_path):
    script = "import demur.service.server.pool as p; p.SILENCE_LIMIT = 3; import demur.__main__"
    command = [sys.executable, "-c", script, "serve", "--port", "0", "--workers", "1"]
    log = tmp_path / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, stderr=output)
    try:
        until(lambda: "Listening" in log.read_text() and "Serving" in log.read_text())
        [line] = [line for line in log.read_text().splitlines() if "Serving" in line]
        frozen = psutil.Process(json.loads(line)["pid"])
        frozen.suspend()
        until(lambda: log.read_text().count("Serving") == 2)
        assert f"Worker {frozen.pid} is frozen" in log.read_text()
        assert ended(frozen)
    finally:
        process.terminate()
        process.wait(120)


def test_a_worker_with_a_lasting_fault_ends_so_that_it_is_replaced(
    predictor, seven, monkeypatch, tmp_path
):
    monkeypatch.setattr("demur.service.server.worker.FAULT_GRACE", 1)
    supervisor, pipe = multiprocessing.Pipe()
    broken = copy.copy(predictor)
    listener = socket.create_server(("127.0.0.1", 0))
    setup = WorkerSetup(Settings(), listener, *ConnectionBalancer.for_each_of(1), tmp_path)
    worker = Worker({"": broken}, setup, pipe)
    broken.predict = lambda _: 1 / 0
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/predict"
    with ThreadPoolExecutor(1) as pool, supervisor:
        running = pool.submit(worker.run, listener)
        assert httpx2.post(url, content=seven, timeout=60, trust_env=False).status_code == 500
        running.result(60)
    assert worker.faulty


def test_the_log_has_each_request_by_its_id_and_no_image_or_key(seven):
    text = base64.b64encode(seven).decode()
    with serve(SHIPPED, "--api-key", "s3cret", "--log-level", "debug") as server:
        client = server.client
        client.headers["authorization"] = "Bearer s3cret"
        own = client.post("/predict", json={"image": text}, headers={"x-request-id": "order-17"})
        unsafe = client.post(
            "/predict",
            files={"image": ("private name.png", seven[:60])},
            params={"image": text},
            headers={"x-request-id": '"><script>'},
        )
        client.get(f"/{text}")
        until(lambda: any(event.get("status") == 404 for event in events(server)))
        by_id = {event.get("request_id"): event for event in events(server)}
        log = server.log.read_text()
    assert own.headers["x-request-id"] == "order-17"
    assert (by_id["order-17"]["route"], by_id["order-17"]["status"]) == ("/predict", 200)
    assert by_id[unsafe.headers["x-request-id"]]["code"] == "damaged_image"
    for secret in (text[:30], "s3cret", "private name", "<script>"):
        assert secret not in log
