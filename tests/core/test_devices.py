import logging
from unittest.mock import Mock

import numpy as np
import pytest

from service.core import devices
from service.core.devices import available_cores, open_session
from service.core.engine import Engine, padded_sizes
from service.core.errors import DeviceError


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(devices.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(devices.ctypes, "CDLL", Mock(side_effect=OSError))


def pretend_gpu(monkeypatch, providers):
    monkeypatch.setattr(devices.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda _: Mock(cuInit=lambda _: 0))
    monkeypatch.setattr(devices.ort, "preload_dlls", lambda: None)
    session = Mock(get_providers=lambda: providers)
    monkeypatch.setattr(devices.ort, "InferenceSession", lambda *_, **__: session)


@pytest.mark.usefixtures("no_driver")
def test_cuda_is_refused_with_its_cause(bundle):
    with pytest.raises(DeviceError, match="NVIDIA driver"):
        open_session(bundle.graph, "cuda", 1)


@pytest.mark.usefixtures("no_driver")
def test_auto_takes_the_cpu_and_says_why(bundle, caplog):
    with caplog.at_level(logging.INFO, "service"):
        assert open_session(bundle.graph, "auto", 1)[1] == "cpu"
    assert "NVIDIA driver" in caplog.text


def test_a_silent_fall_back_to_the_cpu_is_caught(monkeypatch):
    pretend_gpu(monkeypatch, ["CPUExecutionProvider"])
    with pytest.raises(DeviceError, match="could not load CUDA"):
        open_session(b"", "cuda", 1)


def test_auto_takes_cuda_when_it_works(monkeypatch):
    pretend_gpu(monkeypatch, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert open_session(b"", "auto", 1)[1] == "cuda"


def test_padding_changes_no_answer(bundle, digits):
    engine, pixels = Engine(bundle.graph, "cpu", 12), digits[0][:17, :, :, None]
    plain = engine.run(pixels)
    engine.padded_sizes = padded_sizes(12)
    assert engine.padded_sizes == [1, 2, 4, 8, 12]
    for name, padded in engine.run(pixels).items():
        np.testing.assert_allclose(padded, plain[name], atol=1e-3)


def test_a_containers_quota_caps_the_cores(tmp_path):
    (tmp_path / "half").write_text("50000 100000\n")
    (tmp_path / "none").write_text("max 100000\n")
    assert available_cores(tmp_path / "half") == 1
    assert available_cores(tmp_path / "none") == available_cores(tmp_path / "missing")
