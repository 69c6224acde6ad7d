import base64
import copy
import json

import numpy as np
import pytest

from demur.service.runtime import decoder, pipeline
from tests.harness.apps import switch
from tests.harness.live import live, until
from tests.harness.server import png

pytestmark = pytest.mark.anyio

WHITE = png(np.full((28, 28), 255, np.uint8))


def giving(predictor, output, value):
    """The predictor, with `value` in one output of its graph for every white image."""

    class Engine:
        def run(self, pixels):
            values = predictor._engine.run(pixels)
            values[output][(pixels == 255).all(axis=(1, 2, 3))] = value
            return values

    faulty = copy.copy(predictor)
    faulty._engine = Engine()
    return faulty


async def probes(service):
    return [(await service.ask(path)).status for path in ("/healthz", "/readyz")]


@pytest.mark.parametrize(("output", "value"), [("probabilities", np.nan), ("ood_score", np.inf)])
async def test_a_non_finite_output_fails_its_own_image_only(predictor, seven, output, value):
    async with live(giving(predictor, output, value)) as service:
        alone = await service.ask("/predict", WHITE)
        assert (alone.status, alone.json()["code"]) == (500, "inference_failed")
        images = [base64.b64encode(file).decode() for file in (seven, WHITE, seven)]
        batch = await service.ask("/predict/batch", json.dumps({"images": images}).encode())
        first, failed, last = batch.json()["results"]
        assert (first["label"], last["label"]) == ("7", "7")
        assert failed["error"]["code"] == "inference_failed"
        assert await probes(service) == [200, 200]


async def test_a_bug_gives_a_problem_object_and_a_traceback_in_the_log(
    predictor, seven, monkeypatch, caplog
):
    async with live(predictor) as service:
        monkeypatch.setattr("demur.service.api.routes.Answer.of", lambda *_: 1 / 0)
        reply = await service.ask("/predict", seven)
        assert (reply.status, reply.json()["code"]) == (500, "internal_error")
        assert "x-request-id" in reply.headers
        assert "ZeroDivisionError" in caplog.text


async def test_a_model_that_fails_everything_turns_the_probes_red(predictor, seven):
    async with live(predictor) as service:
        service.predictor.predict = lambda _: 1 / 0
        assert (await service.ask("/predict", seven)).status == 500
        await until(lambda: service.pipeline.fault)
        assert await probes(service) == [503, 503]
        assert (await service.ask("/predict", seven)).json()["code"] == "service_unavailable"
        assert service.metric("demur_shed_total", reason="fault") == 1


@pytest.mark.parametrize("part", ["model", "decoder"])
async def test_a_hang_turns_the_probes_red_while_it_lasts(predictor, seven, monkeypatch, part):
    monkeypatch.setattr(pipeline, "HUNG_AFTER", 0)
    async with live(predictor, deadline=0.3) as service:
        if part == "decoder":
            open_image = decoder.open_image
            monkeypatch.setattr(
                decoder, "open_image", lambda *given: service.gate.wait(60) and open_image(*given)
            )
        service.gate.clear()
        while not service.pipeline.fault:
            assert (await service.ask("/predict", seven)).status == 503
        assert await probes(service) == [503, 503]
        service.gate.set()
        await until(lambda: not service.pipeline.fault)
        assert await probes(service) == [200, 200]


async def test_a_request_under_way_keeps_its_model_and_is_no_drift_of_the_new_one(predictor, seven):
    async with live(predictor) as service:
        under_way = await service.occupy_model(seven)
        new = copy.copy(predictor)
        new.id = "new@00000000"
        switch(service.app, new)
        service.gate.set()
        assert (await under_way.reply()).json()["model"] == predictor.id
        assert (await service.ask("/predict", seven)).json()["model"] == new.id
        assert service.metric("demur_predictions_total") == 2
        assert service.metric("demur_recent_answers") == 1
