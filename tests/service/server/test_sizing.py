from types import SimpleNamespace

import pytest

from demur.service.server import sizing
from demur.service.server.sizing import choose_workers
from demur.service.settings import Settings

GIB = 2**30


@pytest.fixture
def choose(bundle, monkeypatch):
    def on(cores, memory=None, seconds_for_an_image=0.0001, cuda=False, **settings):
        monkeypatch.setattr(sizing, "available_cores", lambda: cores)
        monkeypatch.setattr(sizing, "can_use_cuda", lambda: cuda)
        monkeypatch.setattr(sizing, "_seconds_for_an_image", lambda _: seconds_for_an_image)
        monkeypatch.setattr(sizing, "memory_limit", lambda: memory)
        return choose_workers(bundle, Settings(**settings))

    return on


def test_a_light_model_gets_a_worker_for_each_core_up_to_eight(choose):
    assert [choose(cores) for cores in (1, 4, 64)] == [1, 4, 8]


def test_a_heavy_model_gets_one_worker(choose):
    assert choose(4, seconds_for_an_image=0.03) == 1


def test_a_model_between_gets_enough_workers_for_python_and_none_idle(choose):
    assert [choose(cores, seconds_for_an_image=0.003) for cores in (2, 4, 8)] == [1, 2, 4]
    assert choose(8, threads=4) == 2


def test_a_gpu_gets_one_worker_unless_it_is_left_unused(choose):
    assert [choose(4, cuda=True, device=device) for device in ("auto", "cpu")] == [1, 4]


def test_workers_at_their_limits_fit_in_the_containers_memory(choose):
    assert [choose(8, memory=size * GIB) for size in (1, 2, 4)] == [1, 1, 2]
    assert choose(8, memory=2 * GIB, max_decode_bytes=GIB // 8) == 2


def test_windows_gets_one_worker_and_is_told_so(choose, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "sys", SimpleNamespace(platform="win32"))
    assert (choose(1), caplog.messages) == (1, [])
    assert choose(4) == choose(1, workers=3) == 1
    assert "on Windows. Starting 1, and not 3." in caplog.messages[-1]
