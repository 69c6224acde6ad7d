import asyncio
import base64
import gc
import gzip
import json
import math
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from demur.errors import UnavailableError
from demur.service.api import compression
from demur.service.runtime import decoder
from demur.service.runtime.admission import Admission, LatencyEstimate, Limits, Reservation
from tests.harness.live import live, until
from tests.harness.server import png

pytestmark = pytest.mark.anyio

# The tests say that an image takes 100 s, so the machine's real speed decides nothing.
PATIENT = {"max_wait": 250, "deadline": 1000}
LARGE = png(np.zeros((1500, 1500), np.uint8))


def batch_of(image, count):
    return json.dumps({"images": [base64.b64encode(image).decode()] * count}).encode()


async def test_a_long_wait_is_refused_before_the_body_is_sent(predictor, seven):
    async with live(predictor, **PATIENT) as service:
        service.pace(100)
        accepted = [await service.occupy_model(seven)]
        accepted += [await service.post("/predict", seven) for _ in range(2)]
        await until(lambda: service.load.queued_images == 3)

        refusal = await (await service.post("/predict", b"", size=len(seven))).reply()
        assert (refusal.status, refusal.json()["code"]) == (503, "overloaded")
        assert 300 <= int(refusal.headers["retry-after"]) < 400
        assert service.metric("demur_shed_total", reason="wait") == 1
        assert service.metric("demur_requests_total", route="/predict", status="503") == 1
        for path in ("/healthz", "/readyz", "/metrics"):
            assert (await service.ask(path)).status == 200

        service.gate.set()
        assert [(await wire.reply()).status for wire in accepted] == [200] * 3
        assert (await service.ask("/predict", seven)).status == 200


async def test_a_queue_that_fills_during_an_upload_refuses_it_unparsed(predictor, seven):
    async with live(predictor, **PATIENT) as service:
        service.pace(300)
        late = await service.post("/predict", b"{not", size=9)
        await until(lambda: service.admission.held_bytes == 4)
        await service.occupy_model(seven)
        await late.send(b" json")
        assert (await late.reply()).status == 503


async def test_bytes_held_refuse_large_bodies_first_and_are_given_back(predictor, seven):
    padded = seven + bytes(2_000_000)
    async with live(predictor, max_held_bytes=5_000_000) as service:
        holder = await service.post("/predict", bytes(3_000_000), size=4_000_000)
        await until(lambda: service.admission.held_bytes == 3_000_000)
        assert (await service.ask("/predict", padded)).json()["code"] == "overloaded"
        assert (await service.ask("/predict", seven)).status == 200
        assert service.metric("demur_shed_total", reason="memory") == 1
        holder.close()
        await until(lambda: service.admission.held_bytes == 0)
        assert (await service.ask("/predict", padded * 3)).status == 200  # Alone, any body fits.


async def test_clients_that_promise_much_and_stall_displace_nobody(predictor, seven):
    async with live(predictor, **PATIENT) as service:
        service.pace(100)
        for _ in range(10):
            await service.post("/predict", b"x", size=60_000_000)
        await until(lambda: service.admission.held_bytes == 10)
        assert (await service.ask("/predict", seven + bytes(2_000_000))).status == 200


@pytest.mark.parametrize("path", ["/predict", "/predict/batch"])
async def test_nothing_is_computed_for_a_client_that_has_gone(predictor, seven, path):
    async with live(predictor, **PATIENT) as service:
        first = await service.occupy_model(seven)
        leaver = await service.post(path, seven if path == "/predict" else batch_of(seven, 50))
        await until(lambda: service.load.owed_images > 1)
        leaver.close()
        await until(lambda: service.load.owed_images == 1)
        service.gate.set()
        assert (await first.reply()).status == (await service.ask("/predict", seven)).status == 200
        assert service.batches == [1, 1]
        assert service.metric("demur_requests_total", status="499") == 1


async def test_nothing_is_computed_past_the_deadline(predictor, seven):
    async with live(predictor, deadline=2) as service:
        late = await service.post("/predict", b"", size=len(seven))
        service.pipeline.admission.check_queue = lambda *_: None
        stuck = await service.occupy_model(seven)
        await late.send(seven)
        for reply in (await stuck.reply(), await late.reply()):
            assert (reply.status, reply.json()["code"]) == (503, "deadline_exceeded")
            assert "retry-after" in reply.headers
        service.gate.set()
        assert (await service.ask("/predict", seven)).status == 200
        assert service.batches == [1, 1]
        assert service.metric("demur_shed_total", reason="deadline") == 2


async def test_a_batch_keeps_the_answers_it_has_at_the_deadline(predictor, seven):
    async with live(predictor, deadline=2) as service:
        predict = service.predictor.predict

        def only_once(pixels):
            predictions = predict(pixels)
            service.gate.clear()
            return predictions

        service.predictor.predict = only_once
        results = (await service.ask("/predict/batch", batch_of(seven, 100))).json()["results"]
        outcomes = [result.get("label") or result["error"]["code"] for result in results]
        assert outcomes.count("7") == service.batches[0]
        assert outcomes.count("deadline_exceeded") == 100 - service.batches[0]


async def test_a_single_image_overtakes_a_large_batch_and_another_batch_waits(predictor, seven):
    async with live(predictor, **PATIENT) as service:
        service.pace(100)
        service.gate.clear()
        batch = await service.post("/predict/batch", batch_of(seven, 200))
        await until(lambda: service.batches)
        assert (await service.ask("/predict/batch", batch_of(seven, 2))).status == 503

        other = png(np.zeros((28, 28), np.uint8))
        order, predict = [], service.predictor.predict
        service.predictor.predict = lambda x: order.extend(x.any(axis=(1, 2, 3))) or predict(x)
        single = await service.post("/predict", other)
        await until(
            lambda: service.metric("demur_stage_duration_seconds_count", stage="decode") == 3
        )
        service.gate.set()
        assert (await single.reply()).status == 200
        assert [result["label"] for result in (await batch.reply()).json()["results"]] == [
            "7"
        ] * 200
        assert order.index(False) <= 4
        assert (service.load.queued_images, service.load.owed_images) == (0, 0)


async def test_large_images_share_a_memory_budget_and_hold_up_no_small_one(
    predictor, seven, monkeypatch
):
    release, decoding, decode = threading.Event(), [], decoder.decode

    def held(*arguments):
        decoding.append(True)
        release.wait(60)
        return decode(*arguments)

    monkeypatch.setattr(decoder, "decode", held)
    monkeypatch.setattr(decoder, "available_cores", lambda: 4)
    async with live(predictor, max_decode_bytes=30_000_000, **PATIENT) as service:
        leaver = await service.post("/predict", LARGE)
        await until(lambda: decoding)
        waiting = await service.post("/predict", LARGE)
        await until(lambda: service.load.queued_images == 2)
        leaver.close()  # Its thread runs on, and so keeps the memory.
        await until(lambda: service.load.queued_images == 1)
        assert (await service.ask("/predict", seven)).status == 200
        assert len(decoding) == 1
        release.set()
        assert (await waiting.reply()).status == 200

        never_fits = await service.ask("/predict", png(np.zeros((2000, 2000), np.uint8)))
        assert (never_fits.status, never_fits.json()["code"]) == (413, "too_many_pixels")


async def test_no_upload_outlives_its_request_or_waits_for_the_collector(predictor, seven):
    padding = bytes(3_000_000)
    good = seven + padding
    bad = [
        ("/predict", b"no image" + padding),
        ("/predict", LARGE[:100] + padding),
        ("/predict", b'{"image": "' + b"?" * len(padding) + b'"}'),
        ("/predict", b'{"cut": "' + b"?" * len(padding)),
        ("/predict/batch", batch_of(padding, 2)),
    ]
    async with live(predictor, **PATIENT) as service:
        await service.ask("/predict", b"loads every Pillow plug-in")
        gc.disable()
        tracemalloc.start()
        try:
            for request in bad:
                await service.ask(*request)
            await service.occupy_model(seven)
            for path in ("/predict", "/predict/batch"):
                leaver = await service.post(path, good)
                await until(lambda: service.load.queued_images == 2)
                leaver.close()
                await until(lambda: service.load.queued_images == 1)
            await until(lambda: tracemalloc.get_traced_memory()[0] < len(padding))
        finally:
            tracemalloc.stop()
            gc.enable()


def test_one_stall_barely_moves_the_pace_but_a_lasting_slowdown_does():
    latency = LatencyEstimate(0.001)
    latency.record(2.0)
    assert latency.seconds < 0.005
    for _ in range(50):
        latency.record(2.0)
    assert latency.seconds == pytest.approx(2.0, rel=0.1)


async def test_explanations_are_admitted_by_their_own_pace_and_starve_no_plain_request(
    predictor, seven
):
    async with live(predictor, max_wait=250, deadline=10_000) as service:
        gate, explain = threading.Event(), predictor.explainer.explain
        service.predictor.explainer = SimpleNamespace(
            explain=lambda *a: gate.wait(60) and explain(*a)
        )
        service.pace(50)
        first = await service.post("/predict/batch?explain=true", batch_of(seven, 60))
        await until(lambda: service.admission.owed_explanations == 60)
        assert (await service.ask("/predict/batch?explain=true", batch_of(seven, 2))).status == 503
        assert (await service.ask("/predict", seven)).status == 200
        gate.set()
        assert all("explanation" in each for each in (await first.reply()).json()["results"])
        assert (service.admission.queued_explanations, service.admission.owed_explanations) == (
            0,
            0,
        )


async def test_bodies_that_inflate_manyfold_hold_up_only_one_another(seven, monkeypatch):
    gate, inflate, limits = threading.Event(), compression.inflate, Limits(max_wait=0.3)
    monkeypatch.setattr(
        compression,
        "inflate",
        lambda body, most: (most < 2**24 or gate.wait(60)) and inflate(body, most),
    )
    inflater, large = compression.Inflater(limits), bytes(2**24)
    waiting = [asyncio.ensure_future(inflater.inflate(gzip.compress(large))) for _ in range(3)]
    with pytest.raises(UnavailableError):
        await waiting.pop()
    for usual in (seven, bytes(1920 * 1080 * 3)):
        assert await inflater.inflate(gzip.compress(usual)) == usual
    gate.set()
    assert await asyncio.gather(*waiting) == [large] * 2


def test_a_flood_on_one_model_leaves_another_its_turn_and_some_memory():
    admission = Admission(Limits(max_held_bytes=1000), lambda _: 1, lambda: 0)
    with pytest.raises(UnavailableError, match="work queued"):
        [Reservation(admission, "flooded").enter_queue(math.inf) for _ in range(5)]
    with pytest.raises(UnavailableError, match="uploads"):
        [Reservation(admission, "flooded").hold(100) for _ in range(10)]
    Reservation(admission, "flooded").enter_queue(seconds_left=2)  # It goes ahead of the queue.
    (other := Reservation(admission, "other")).hold(100)
    other.enter_queue(math.inf)
    assert (admission.held_bytes, admission.loads["other"].queued_images) == (1000, 1)
