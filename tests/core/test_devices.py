import logging
from unittest.mock import Mock

import onnx.parser
import pytest

from service.core import devices
from service.core.devices import available_cores, open_session, stray_nodes
from service.core.engine import Engine
from service.core.errors import DeviceError


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setattr(devices.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(devices.ctypes, "CDLL", Mock(side_effect=OSError))


@pytest.mark.usefixtures("no_driver")
def test_cuda_is_refused_with_its_cause(bundle):
    with pytest.raises(DeviceError, match="NVIDIA driver"):
        Engine(bundle.graph, "cuda", 1)


@pytest.mark.usefixtures("no_driver")
def test_auto_takes_the_cpu_and_says_why(bundle, caplog):
    with caplog.at_level(logging.INFO, "service"):
        assert Engine(bundle.graph, "auto", 1).device == "cpu"
    assert "NVIDIA driver" in caplog.text


def test_a_silent_fall_back_to_the_cpu_is_caught(monkeypatch):
    session = Mock(get_providers=lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(devices.ort, "InferenceSession", lambda *_, **__: session)
    with pytest.raises(DeviceError, match="could not load CUDA"):
        open_session(b"", "cuda", 1)


def test_a_fixed_batch_folds_shape_nodes_away():
    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        flatten (float[batch, 2, 3] x) => (float[batch, 6] y) <int64[1] six = {6}> {
            rows = Shape <end = 1> (x)
            shape = Concat <axis = 0> (rows, six)
            flat = Reshape (x, shape)
            y = Relu (flat)
        }""").SerializeToString()
    session = open_session(graph, "cpu", 1, batch=4)
    assert stray_nodes(session, "cuda") == {"Reshape": 1, "Relu": 1}
    assert not stray_nodes(session, "cpu")


def test_a_containers_quota_caps_the_cores(tmp_path):
    (tmp_path / "half").write_text("50000 100000\n")
    (tmp_path / "none").write_text("max 100000\n")
    assert available_cores(tmp_path / "half") == 1
    assert available_cores(tmp_path / "none") == available_cores(tmp_path / "missing")
