import asyncio
import copy
import threading
from unittest.mock import Mock

from demur.service.runtime.admission import Limits
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.scheduling import Job


def test_the_next_image_is_decoded_while_the_model_runs(predictor, seven):
    running, decoded = threading.Event(), threading.Event()
    overlapped = []

    def predict(pixels):
        running.set()
        overlapped.append(decoded.wait(20))
        return predictor.predict(pixels)

    def stage_took(stage, _):
        if stage == "decode" and running.is_set():
            decoded.set()

    async def scenario():
        pipeline = Pipeline(Limits(), Mock(stage_took=stage_took))
        slow = copy.copy(predictor)
        slow.predict = predict
        async with pipeline.running():
            first = asyncio.create_task(pipeline.predict(Job(slow), seven))
            await asyncio.to_thread(running.wait, 20)
            await asyncio.gather(first, pipeline.predict(Job(slow), seven))

    asyncio.run(scenario())
    assert overlapped == [True, True]
