import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from demur.errors import DeviceError, InferenceError
from demur.inference.engine import Engine, padded_sizes
from demur.inference.predictor import Predictor

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 28, 28, 1), np.uint8)


@pytest.fixture(scope="module")
def padding(bundle):
    return Engine(bundle.graph, "cpu", 12, threads=1, always_pad=True)


@pytest.fixture(scope="module")
def assert_right(predictor):
    expected = vars(predictor.run(PIXELS))

    def assert_right(outputs, rows):
        assert outputs.keys() == expected.keys()
        for name, values in outputs.items():
            np.testing.assert_allclose(values, expected[name][rows], rtol=1e-4, atol=1e-4)

    return assert_right


def test_there_are_few_sizes_and_the_last_is_the_largest_batch():
    sizes = [padded_sizes(largest) for largest in (1, 2, 4, 5, 32)]
    assert sizes == [[1], [1, 2], [1, 4], [1, 4, 5], [1, 4, 16, 32]]


def test_padding_changes_no_answer_and_later_runs_change_no_result(padding, assert_right):
    batches = [np.arange(count) + count for count in (12, 3, 1, 5, 4, 2, 1, 17)]
    results = [padding.run(PIXELS[rows]) for rows in batches]
    for outputs, rows in zip(results, batches, strict=True):
        assert_right(outputs, rows)


def test_a_strided_view_is_read_as_it_looks(padding, assert_right):
    assert_right(padding.run(PIXELS[::-10]), np.arange(40)[::-10])


def test_threads_get_their_own_answers(padding, assert_right):
    batches = np.random.default_rng(0).integers(40, size=(100, 3))
    with ThreadPoolExecutor(6) as pool:
        for outputs, rows in zip(pool.map(padding.run, PIXELS[batches]), batches, strict=True):
            assert_right(outputs, rows)


@pytest.mark.parametrize("pixels", [PIXELS[:2, :1], PIXELS[:2] / 255])
def test_pixels_that_the_buffer_would_convert_are_refused(padding, pixels):
    with pytest.raises(InferenceError, match=r"uint8 images of shape \(28, 28, 1\)"):
        padding.run(pixels)


def test_every_size_is_warm_before_the_first_image(bundle, gpu):
    predictor = Predictor(bundle, threads=1)
    assert predictor.device == "cuda"
    assert not any(plan.no_cuda_graph for plan in predictor.plans.values())
    assert gpu.sizes("open") == [1, 4, 16, 32]
    gpu.events.clear()
    for count in (1, 2, 17, 5, 33):
        predictor.run(PIXELS[:count])
    assert gpu.sizes("run") == [1, 4, 32, 16, 32, 1]
    assert not gpu.sizes("open")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("open", "control flow"), ("run", "failure 900"), ("stale", "differs"), ("stray", "1 Det")],
)
def test_a_model_that_cannot_be_recorded_runs_without(
    bundle, gpu, caplog, assert_right, fault, cause
):
    gpu.fault = lambda _, captured: fault if captured else None
    engine = Engine(bundle.graph, "cuda", 4, threads=1)
    assert all(cause in plan.no_cuda_graph for plan in engine.warm_up().values())
    assert cause in caplog.text
    assert gpu.sizes("open") == [1, 1, 4]
    assert len({thread for *_, thread in gpu.events}) == 1
    assert_right(engine.run(PIXELS[:3]), np.arange(3))


def test_a_gpu_that_cannot_run_the_model_is_refused_or_passed_over(bundle, gpu):
    gpu.fault = lambda *_: "run"
    with pytest.raises(DeviceError, match="A batch of 1 fails on cuda: CUDA failure 900"):
        Engine(bundle.graph, "cuda", 4)
    assert Engine(bundle.graph, "auto", 4).device == "cpu"


def test_the_probes_are_checked_at_every_size(bundle, gpu):
    gpu.fault = lambda size, _: "skewed" if size == 16 else None
    with pytest.raises(DeviceError, match="away from those that its thresholds were set on"):
        Predictor(bundle, threads=1)


def test_through_a_reload_one_thread_opens_runs_and_drops_both_models(bundle, gpu, assert_right):
    old = Engine(bundle.graph, "cuda", 1, threads=1)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(Predictor, bundle, threads=1)
        while not loading.done():
            assert_right(old.run(PIXELS[:1]), [0])
    del old
    gc.collect()
    assert gpu.dropped.acquire(timeout=30)
    assert gpu.sizes("drop") == [1]
    [thread] = {thread for *_, thread in gpu.events}
    assert thread != threading.get_ident()
    assert_right(vars(loading.result().run(PIXELS[:1])), [0])
