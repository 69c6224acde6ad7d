"""Short runs of the chaos benchmark. They assert nothing about speed or memory."""

import asyncio

import pytest

from tests.conftest import SHIPPED
from tests.harness.chaos import faults, mixed, overload, photos
from tests.harness.chaos.clients import RIGHT
from tests.harness.chaos.watching import Watch
from tests.harness.files import header_bombs, transparent_png
from tests.harness.server import serve

pytestmark = pytest.mark.slow


def test_good_clients_get_their_own_answers_among_bad_ones_and_reloads():
    flags = ["--workers", "2", "--upload-timeout", "4", "--max-wait", "60", "--deadline", "120"]
    outcome = mixed.run(SHIPPED, 4, flags)
    assert set(outcome.good) == set(outcome.good_batch) == {RIGHT}
    assert {"400", "422"} <= set(outcome.broken) <= {"200", "400", "413", "415", "422"}
    assert (set(outcome.oversized), set(outcome.stalled)) == ({"413"}, {"408"})
    assert min(outcome.reloads.values()) >= 2
    assert outcome.status_500 == outcome.logged_tracebacks == 0
    assert outcome.worker_restarts == outcome.failed_probes == 0


def test_floods_and_bombs_get_answers_or_refusals_and_the_probes_stay_green(seven):
    files = header_bombs() | {"large": transparent_png(2000)}
    with serve(SHIPPED, "--max-wait", "0.001") as server:
        flood = overload.Phase(server.port, seven, seconds=1)
        asyncio.run(overload.closed_loop(flood, connections=100))
        watch = Watch(server)
        statuses = asyncio.run(photos.bombard(server, files, watch, seconds=1.5))
        assert server.answers([seven])[0]["label"] == "7"
        alone = {
            server.client.post("/predict", content=bomb).status_code
            for bomb in header_bombs().values()
        }
    assert alone == {413}
    assert {status for status, _, _ in flood.replies} == {200, 503}
    bombs = {status for kind in statuses.keys() & header_bombs() for status in statuses[kind]}
    assert set() < bombs <= {413, 503}
    assert set(statuses["large"]) <= {200, 503}
    assert watch.failed_probes == 0


def test_answers_and_probes_go_on_while_the_machine_misbehaves():
    if not faults.can_run():
        pytest.skip("unshare cannot make a mount namespace")
    outcome = faults.run(SHIPPED, 4, ["--max-wait", "60", "--deadline", "120"])
    assert len(outcome.faults) == 5
    assert {*outcome.images, *outcome.batches} - {faults.KILLED} == {RIGHT}
    assert set(outcome.probes) - {faults.KILLED} == {"200"}
    assert (outcome.exited, outcome.logged_tracebacks) == (False, 0)
    assert outcome.status_after_sigterm == 0
