import asyncio
import threading
from unittest.mock import Mock

import numpy as np

from service.core.errors import InferenceError
from service.runtime.batcher import Batcher

POISON = 13


class GatedModel:
    """Echoes each image's number, once the gate is open."""

    def __init__(self):
        self.batches = []
        self.busy, self.gate = threading.Event(), threading.Event()

    def __call__(self, pixels):
        self.batches.append(pixels.tolist())
        self.busy.set()
        self.gate.wait(10)
        if POISON in pixels:
            raise InferenceError("poisoned")
        return pixels.tolist()


def run(numbers, cancel=(), max_batch=8):
    """Send the first number, and the rest while the model is busy with it."""
    model = GatedModel()

    async def scenario():
        batcher = Batcher(model, max_batch, Mock())
        loop = asyncio.create_task(batcher.run())
        tasks = [asyncio.create_task(batcher.submit(np.array(numbers[0])))]
        await asyncio.to_thread(model.busy.wait, 10)
        tasks += [asyncio.create_task(batcher.submit(np.array(n))) for n in numbers[1:]]
        await asyncio.sleep(0)
        for position in cancel:
            tasks[position].cancel()
        model.gate.set()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert not loop.done()
        loop.cancel()
        return results

    return asyncio.run(scenario()), model.batches


def test_a_batch_is_whatever_waits_when_the_model_comes_free():
    results, batches = run([0, 1, 2, 3, 4], max_batch=3)
    assert batches == [[0], [1, 2, 3], [4]]
    assert results == [0, 1, 2, 3, 4]


def test_an_image_that_breaks_the_model_fails_alone():
    results, _ = run([0, 1, POISON, 3])
    assert isinstance(results.pop(2), InferenceError)
    assert results == [0, 1, 3]


def test_abandoned_images_are_not_computed_and_do_not_stop_the_loop():
    results, batches = run([0, 1, 2, 3], cancel=[0, 2])
    assert batches == [[0], [1, 3]]
    assert (results[1], results[3]) == (1, 3)
