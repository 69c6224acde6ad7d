import asyncio
import math
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from demur.errors import InferenceError, UnavailableError
from demur.service.runtime.batcher import Batcher
from demur.service.runtime.scheduling import Job
from tests.harness.live import until

POISON = 13
PROBE = 99


@pytest.fixture(autouse=True)
def _no_batch_is_too_slow(monkeypatch):
    monkeypatch.setattr("demur.service.runtime.batcher._BATCH_SECONDS", 1000)


class GatedModel:
    """Echoes each image's number, once the gate is open."""

    def __init__(self, max_batch=8, fails_on=(POISON,), parallel_batches=1):
        self.device, self.parallel_batches = "cpu", parallel_batches
        self.manifest = SimpleNamespace(max_batch=max_batch)
        self.probes = SimpleNamespace(pixels=np.array([PROBE]))
        self.fails_on = fails_on
        self.batches, self.single_threaded, self.threads = [], [], set()
        self.abreast = threading.Barrier(parallel_batches)
        self.busy, self.gate = threading.Event(), threading.Event()

    def predict(self, pixels):
        self.batches.append(pixels.tolist())
        self.threads.add(threading.current_thread())
        self.busy.set()
        self.gate.wait(30)
        if np.isin(pixels, self.fails_on).any():
            raise InferenceError("poisoned")
        return pixels.tolist()

    def predict_single_threaded(self, pixels):
        self.single_threaded.append(pixels.tolist())
        self.abreast.wait(30)
        return pixels.tolist()


async def send(batcher, model, number, key="", seconds=math.inf):
    entry = batcher.enter(Job(model, key, time.perf_counter() + seconds))
    try:
        return await batcher.submit(entry, np.array(number))
    finally:
        batcher.leave(entry)


def run(images, cancel=(), seconds_per_image=0):
    """Send the first (model, number), and the rest while the model is busy with it.

    Gives the results, and then that of one more image.
    """

    async def scenario():
        batcher = Batcher(Mock())
        batcher.expect(images[0][0], seconds_per_image)
        loop = asyncio.create_task(batcher.run())

        def submit(model, number):
            return asyncio.create_task(send(batcher, model, number))

        tasks = [submit(*images[0])]
        await asyncio.to_thread(images[0][0].busy.wait, 30)
        tasks += [submit(*image) for image in images[1:]]
        await asyncio.sleep(0)
        for position in cancel:
            tasks[position].cancel()
        for model, _ in images:
            model.gate.set()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        [afterwards] = await asyncio.gather(submit(images[0][0], 50), return_exceptions=True)
        loop.cancel()
        await asyncio.gather(loop, return_exceptions=True)
        return results, afterwards

    return asyncio.run(scenario())


def test_a_batch_is_whatever_waits_when_the_model_comes_free():
    model = GatedModel(max_batch=3)
    assert run([(model, n) for n in range(5)]) == ([0, 1, 2, 3, 4], 50)
    assert model.batches == [[0], [1, 2, 3], [4], [50]]


def test_a_slow_model_gets_smaller_batches():
    model = GatedModel()
    run([(model, n) for n in range(8)], seconds_per_image=900)
    assert model.batches[:2] == [[0], [1, 2]]


def test_a_lone_image_gets_all_cores_and_a_crowd_runs_abreast():
    model = GatedModel(parallel_batches=2)
    assert run([(model, n) for n in range(7)]) == (list(range(7)), 50)
    assert model.batches == [[0], [50]]
    assert sorted(model.single_threaded) == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("may_block", "seconds_per_image", "parallel_batches", "on_the_loop"),
    [(True, 0.001, 1, True), (False, 0.001, 1, False), (True, 1, 1, False), (True, 0, 2, False)],
)
def test_only_a_light_model_in_a_worker_of_ours_runs_on_the_event_loop(
    may_block, seconds_per_image, parallel_batches, on_the_loop
):
    model = GatedModel(parallel_batches=parallel_batches)
    model.gate.set()

    async def scenario():
        batcher = Batcher(Mock(), may_block)
        batcher.expect(model, seconds_per_image)
        running = asyncio.create_task(batcher.run())
        assert await send(batcher, model, 1) == 1
        running.cancel()

    asyncio.run(scenario())
    assert (model.threads == {threading.current_thread()}) == on_the_loop


def test_on_a_gpu_one_full_batch_stands_ready_behind_the_running_one():
    model = GatedModel(max_batch=2)
    model.device = "cuda"

    async def scenario():
        batcher = Batcher(Mock())
        running = asyncio.create_task(batcher.run())
        replies = asyncio.gather(*(send(batcher, model, n) for n in range(7)))
        await until(lambda: len(model.batches) >= 2)
        assert sorted(model.batches) == [[0, 1], [2, 3]]
        model.gate.set()
        assert await replies == list(range(7))
        running.cancel()

    asyncio.run(scenario())


@pytest.mark.parametrize("may_block", [False, True])
def test_the_pace_counts_what_the_loop_does_between_batches(may_block, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("demur.service.runtime.batcher.time", Mock(perf_counter=lambda: clock.now))
    model = GatedModel(max_batch=1)
    model.gate.set()

    async def scenario():
        def answering_takes_a_second(_):
            clock.now += 1

        batcher = Batcher(Mock(batch_ran=answering_takes_a_second), may_block)
        running = asyncio.create_task(batcher.run())
        await asyncio.gather(*(send(batcher, model, 0) for _ in range(100)))
        running.cancel()
        return batcher.pace()

    assert asyncio.run(scenario()) == pytest.approx(1, abs=0.01)


def test_a_reload_does_not_mistake_one_models_cost_for_the_others():
    batcher, heavy, light = Batcher(Mock()), GatedModel(), GatedModel()
    batcher.expect(heavy, 400)
    batcher.expect(light, 0.001)
    assert [batcher.batch_size(model) for model in (heavy, light)] == [2, 8]


def test_an_image_that_breaks_the_model_fails_alone():
    model = GatedModel()
    results, afterwards = run([(model, n) for n in (0, 1, POISON, 3)])
    assert isinstance(results.pop(2), InferenceError)
    assert (results, afterwards) == ([0, 1, 3], 50)


def test_abandoned_images_are_not_computed_and_do_not_stop_the_loop():
    model = GatedModel()
    results, afterwards = run([(model, n) for n in range(4)], cancel=[0, 2])
    assert model.batches == [[0], [1, 3], [50]]
    assert (results[1], results[3], afterwards) == (1, 3, 50)


def test_each_image_goes_to_its_own_model():
    old, new = GatedModel(), GatedModel()
    results, _ = run([(old, 0), (old, 1), (new, 2), (new, 3), (old, 4)])
    assert results == [0, 1, 2, 3, 4]
    assert (old.batches, new.batches) == ([[0], [1], [4], [50]], [[2, 3]])


def test_a_model_that_fails_its_own_probe_stops_the_batcher_and_leaves_nobody_waiting():
    model = GatedModel(fails_on=(1, 2, PROBE))
    results, afterwards = run([(model, n) for n in range(3)])
    assert [type(result) for result in results] == [int, InferenceError, UnavailableError]
    assert isinstance(afterwards, UnavailableError)


def test_a_cpu_batch_is_sized_by_the_models_pace(monkeypatch):
    monkeypatch.undo()

    def size(seconds_per_image):
        batcher, model = Batcher(Mock()), GatedModel()
        model.manifest = Mock(max_batch=32)
        batcher.expect(model, seconds_per_image)
        return batcher.batch_size(model)

    assert [size(seconds) for seconds in (0.0001, 0.0035, 0.05, 1)] == [32, 22, 4, 1]


def test_batches_that_run_side_by_side_each_count_their_share_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("demur.service.runtime.batcher.time", clock)
    model, batcher = GatedModel(parallel_batches=2), Batcher(Mock())
    model.abreast = threading.Barrier(2, action=lambda: setattr(clock, "now", 8))
    latency = batcher._schedule.queues[""].latency = Mock(seconds=1)

    async def scenario():
        loop = asyncio.create_task(batcher.run())
        await asyncio.gather(*(send(batcher, model, number) for number in range(6)))
        loop.cancel()
        await asyncio.gather(loop, return_exceptions=True)

    asyncio.run(scenario())
    assert [call.args for call in latency.record.call_args_list] == [(4, 3), (4, 3)]


def in_order(requests, seconds_per_image=10):
    """Each is a model's key and a deadline. They come while the model is busy with another image.

    Gives the numbers of those that ran, in their order, and of those that were refused at once.
    """
    model = GatedModel(max_batch=1)

    async def scenario():
        batcher = Batcher(Mock(), patience=10**6)
        for key in ("busy", *(key for key, _ in requests)):
            batcher.expect(model, seconds_per_image, key)
        running = asyncio.create_task(batcher.run())
        tasks = [asyncio.create_task(send(batcher, model, -1, "busy"))]
        await asyncio.to_thread(model.busy.wait, 30)
        tasks += [asyncio.create_task(send(batcher, model, n, *r)) for n, r in enumerate(requests)]
        await asyncio.sleep(0)
        refused = [number for number, task in enumerate(tasks[1:]) if task.done()]
        model.gate.set()
        await asyncio.gather(*tasks, return_exceptions=True)
        running.cancel()
        return [number for [number] in model.batches[1:]], refused

    return asyncio.run(scenario())


def test_the_earliest_deadline_goes_first_and_what_would_be_late_is_refused_at_once():
    deadlines = [math.inf, 500, 35, 25, 15, 36]  # Each image takes 10, as does the running one.
    assert in_order([("a", seconds) for seconds in deadlines]) == ([3, 2, 1, 0], [4, 5])


def test_models_take_turns_however_many_deadlines_one_has():
    ran, _ = in_order([("flooded", 1000)] * 6 + [("other", math.inf)] * 2)
    assert ran[:3].count(6) == ran[:5].count(7) == 1


def test_between_models_that_are_level_the_earliest_deadline_goes_first():
    assert in_order([("a", math.inf), ("b", 900), ("c", 300)], 0.001)[0] == [2, 1, 0]


def test_a_batch_is_no_larger_than_its_first_deadline_allows(monkeypatch):
    monkeypatch.setattr("demur.service.runtime.batcher._CONTESTED_BATCH_SECONDS", 1000)
    model = GatedModel()
    model.gate.set()

    async def scenario():
        batcher = Batcher(Mock(), patience=10**6)
        batcher.expect(model, 10)
        running = asyncio.create_task(batcher.run())
        await asyncio.gather(
            *(send(batcher, model, n, "", math.inf if n else 35) for n in range(6))
        )
        running.cancel()

    asyncio.run(scenario())
    assert model.batches[0] == [0, 1, 2]


def test_a_model_that_was_timed_on_a_busy_machine_soon_meets_its_deadlines():
    model = GatedModel()
    model.gate.set()

    async def scenario():
        batcher = Batcher(Mock())
        batcher.expect(model, 100)
        running = asyncio.create_task(batcher.run())
        with pytest.raises(UnavailableError):
            await send(batcher, model, 1, seconds=50)
        await until(lambda: batcher._cost(model).quickest < 50)
        assert await send(batcher, model, 2, seconds=50) == 2
        running.cancel()

    asyncio.run(scenario())


@pytest.mark.anyio
async def test_a_model_that_asks_for_little_overtakes_a_flood_on_each_core():
    flooded, other = GatedModel(max_batch=1, parallel_batches=2), GatedModel(parallel_batches=2)
    flooded.predict_single_threaded = flooded.predict  # Both cores wait at its gate.
    batcher = Batcher(Mock())
    batcher.expect(flooded, 0.02, "flooded")
    running = asyncio.create_task(batcher.run())
    flood = asyncio.gather(*(send(batcher, flooded, n, "flooded") for n in range(100, 140)))
    await until(lambda: len(flooded.batches) == 2)
    first = asyncio.create_task(send(batcher, other, 1, "other"))
    await until(lambda: other.single_threaded)
    second = await asyncio.wait_for(send(batcher, other, 2, "other"), 20)  # They run abreast.
    assert (await first, second) == (1, 2)
    assert (other.batches, len(flooded.batches)) == ([], 2)
    flooded.gate.set()
    assert await flood == list(range(100, 140))
    running.cancel()
