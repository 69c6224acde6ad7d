import asyncio

import pytest

from demur.service.server.ipc import ConnectionBalancer
from demur.service.settings import Settings
from tests.harness.live import live, until
from tests.harness.wire import LOST, head

pytestmark = pytest.mark.anyio


async def test_an_upload_that_trickles_times_out(predictor):
    async with live(predictor, upload_timeout=0.3) as service:
        wire = await service.post("/predict", b"x", size=1_000_000)
        replying = asyncio.create_task(wire.reply())
        while not service.admission.held_bytes and not replying.done():
            await asyncio.sleep(0)
        while service.admission.held_bytes:
            await wire.send(b"x")
            await asyncio.sleep(0.05)
        await asyncio.gather(replying, return_exceptions=True)
        assert service.metric("demur_requests_total", status="408") == 1


async def test_an_upload_that_stalls_is_told_so_and_closed(predictor):
    async with live(predictor, upload_timeout=0.3) as service:
        reply = await (await service.post("/predict", b"x", size=2)).reply()
        assert (reply.status, reply.json()["code"]) == (408, "upload_timeout")
        assert reply.headers["connection"] == "close"


async def test_connections_that_stall_outside_a_request_are_dropped(predictor, seven):
    async with live(predictor, upload_timeout=1, keep_alive=1, max_body_bytes=1000) as service:
        connections = service.server.server_state.connections
        working = await service.occupy_model(seven)
        await service.wire().send(b"")
        await service.wire().send(b"POST /predict HTTP/1.1\r\nhost: loc")
        refused = await service.post("/predict", b"", size=5000)
        assert (await refused.reply()).status == 413
        await refused.send(b"part of the body")
        await until(lambda: len(connections) == 1)
        service.gate.set()
        assert (await working.reply()).status == 200


async def test_endless_headers_are_cut_off(predictor):
    async with live(predictor) as service:
        _, writer = await asyncio.open_connection("127.0.0.1", service.port)

        async def send_for_ever():
            writer.write(b"GET /healthz HTTP/1.1\r\nx: ")
            for _ in range(5000):
                writer.write(b"a" * 10_000)
                await writer.drain()

        with pytest.raises(LOST):
            await send_for_ever()
        writer.close()
        assert (await service.ask("/healthz", None, {"cookie": "a" * 30_000})).status == 200


async def test_a_client_without_keep_alive_can_read_an_early_refusal(predictor, seven):
    close = {"connection": "close"}
    async with live(predictor, max_body_bytes=1000) as service:
        wire = service.wire()
        await wire.send(head("/predict", 30_000_000, close), bytes(30_000_000))
        assert (await wire.reply()).status == 413
        assert (await service.ask("/predict", seven, close)).headers["connection"] == "close"
        await until(lambda: not service.server.server_state.connections)


async def test_an_offer_of_http2_is_declined_and_the_request_answered(predictor, seven):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
    async with live(predictor) as service:
        wire = service.wire()
        for _ in range(2):
            assert (await wire.ask("/predict", seven, offer)).json()["label"] == "7"


async def test_a_length_padded_with_thousands_of_zeros_is_read(predictor, seven):
    async with live(predictor) as service:
        wire = service.wire()
        await wire.send(head("/predict", "0" * 5000 + str(len(seven))), seven)
        assert (await wire.reply()).status == 200


async def test_endless_trailers_are_cut_off(predictor):
    async with live(predictor) as service:
        reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
        writer.write(b"POST /predict HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n")
        await until(lambda: service.admission.held_bytes)
        writer.write(b"x: " + b"a" * 70_000)
        assert b" 400 " in await reader.readline()
        writer.close()


@pytest.mark.parametrize(("elsewhere", "some_move"), [(0, True), (10, False)])
async def test_a_worker_with_too_many_connections_answers_and_then_closes_some(
    predictor, seven, elsewhere, some_move
):
    balancer, other = ConnectionBalancer.for_each_of(2)
    other.surplus(elsewhere)
    async with live(predictor, balancer) as service:
        wires = [service.wire() for _ in range(10)]
        await asyncio.gather(*(wire.ask("/healthz") for wire in wires))
        await service.server.on_tick(1)
        replies = await asyncio.gather(*(wire.ask("/predict", seven) for wire in wires))
    assert [reply.status for reply in replies] == [200] * 10
    kept = sum(reply.headers.get("connection") != "close" for reply in replies)
    assert 0 < kept < 10 if some_move else kept == 10


async def test_a_surplus_connection_is_not_closed_unannounced_after_an_early_refusal(
    predictor, seven
):
    async with live(predictor, max_body_bytes=1000) as service:
        wire = service.wire()
        await wire.ask("/healthz")
        [connection] = service.server.server_state.connections
        connection.surplus = True
        await wire.send(head("/predict", 2000))
        assert (await wire.reply()).status == 413
        await wire.send(bytes(2000))
        reply = await wire.ask("/predict", seven)
    assert (reply.status, reply.headers["connection"]) == (200, "close")


async def test_an_idle_connection_lasts_for_keep_alive_and_not_for_the_upload_timeout(predictor):
    async with live(predictor, upload_timeout=0.01, keep_alive=2) as service:
        connections = service.server.server_state.connections
        await service.ask("/healthz")
        await service.wire().send(b"")  # As a load balancer opens one in advance.
        await asyncio.sleep(0.05)
        await service.server.on_tick(0)
        await asyncio.sleep(0.01)
        assert len(connections) == 2
        await until(lambda: not connections)
    assert Settings().keep_alive > 60  # What load balancers keep by default.


async def test_the_image_of_a_client_that_leaves_is_never_run(predictor, seven):
    async with live(predictor) as service:
        wire = await service.occupy_model(seven)
        leaver = await service.post("/predict", seven)
        await until(lambda: service.load.queued_images == 2)
        leaver.close()
        await until(lambda: service.load.queued_images == 1)
        service.gate.set()
        reply = await wire.reply()
    assert (reply.status, reply.json()["label"], service.batches) == (200, "7", [1])


async def test_a_request_being_answered_is_never_shed(predictor, seven, monkeypatch):
    monkeypatch.setattr("demur.service.server.protocol.most_connections", lambda: 3)
    async with live(predictor) as service:
        oldest = await service.occupy_model(seven)
        assert [(await service.ask("/healthz")).status for _ in range(5)] == [200] * 5
        assert len(service.server.server_state.connections) == 3
        service.gate.set()
        assert (await oldest.reply()).status == 200


async def test_idle_connections_are_no_load_to_pass_on(predictor, monkeypatch):
    monkeypatch.setattr("demur.service.server.protocol._IN_USE_FOR", 0)
    balancer, _ = ConnectionBalancer.for_each_of(2)
    async with live(predictor, balancer) as service:
        await asyncio.gather(*(service.ask("/healthz") for _ in range(10)))
        await service.server.on_tick(1)
        assert not any(each.surplus for each in service.server.server_state.connections)
