import logging
from unittest.mock import Mock

import onnx.parser
import pytest

from demur.errors import DeviceError
from demur.inference import devices
from demur.inference.devices import available_cores, cpu_nodes_of, memory_limit, open_session
from demur.inference.engine import Engine, try_cuda
from demur.service.api.models import load
from demur.service.settings import Settings
from tests.harness.chaos.models import edited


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
    with caplog.at_level(logging.INFO, "demur"):
        assert Engine(bundle.graph, "auto", 1).device == "cpu"
    assert "NVIDIA driver" in caplog.text


def test_missing_libraries_are_a_warning_and_print_nothing(bundle, monkeypatch, capsys, caplog):
    monkeypatch.setattr(devices.ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(devices, "_check_driver", lambda: None)
    monkeypatch.setattr(devices.ort, "preload_dlls", lambda: print("Failed to load libcudnn"))
    monkeypatch.setattr(devices, "_open_on_cuda", Mock(side_effect=DeviceError("no cuDNN")))
    assert Engine(bundle.graph, "auto", 1).device == "cpu"
    assert (capsys.readouterr().out, caplog.records[-1].levelname) == ("", "WARNING")


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(devices, "_check_driver", lambda: None)
    monkeypatch.setattr(devices, "_trial_failure", devices._trial_failure.__wrapped__)


@pytest.mark.usefixtures("driver")
def test_a_driver_is_not_enough_unless_a_model_runs(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError, match=r"^CUDA is unavailable: (the NVIDIA|this onnxruntime)"):
        devices.require_cuda()


@pytest.mark.usefixtures("driver")
def test_a_trial_that_crashes_leaves_the_caller_running(monkeypatch):
    monkeypatch.setattr(devices, "_TRIAL", "import os; os._exit(139)")
    with pytest.raises(DeviceError, match="status 139"):
        devices.require_cuda()
    assert not devices.can_use_cuda()
    monkeypatch.setattr(devices, "_TRIAL", "pass")
    assert devices.can_use_cuda()


def test_the_trial_runs_a_model(gpu, capsys):
    try_cuda()
    gpu.fault = lambda *_: "run"
    with pytest.raises(SystemExit, match="1"):
        try_cuda()
    assert capsys.readouterr().out == "A batch of 1 fails on cuda: CUDA failure 900\n"


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        ("CUDA error cudaErrorNoKernelImageForDevice", r"7\.5 to 9\.0 and 12\.0"),
        ("CUDA driver version is insufficient for CUDA runtime version", "supports CUDA 13"),
        ("dlopen failed for libcudnn.so", "`cuda` extra"),
    ],
)
def test_a_failure_to_open_comes_with_its_remedy(monkeypatch, failure, remedy):
    monkeypatch.setattr(devices.ort, "InferenceSession", Mock(side_effect=RuntimeError(failure)))
    with pytest.raises(DeviceError, match=remedy):
        open_session(b"", "cuda", 1)


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", "0"), ("fp16", "1")])
def test_only_half_precision_gets_the_tensor_cores(bundle, gpu, precision, tf32):
    load(edited(bundle, precision=precision), Settings())
    assert gpu.tf32 == {tf32}


def test_a_reload_that_does_not_fit_on_the_gpu_fails_rather_than_take_the_cpu(bundle, gpu):
    serving = load(bundle, Settings())
    gpu.fault = lambda *_: "open"
    assert (serving.device, load(bundle, Settings()).device) == ("cuda", "cpu")
    with pytest.raises(DeviceError):
        load(bundle, Settings(), replacing=serving)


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
    assert cpu_nodes_of(session, "cuda") == {"Reshape": 1, "Relu": 1}
    assert not cpu_nodes_of(session, "cpu")


QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "250000 100000", "memory.max": "4096"}, 3, 4096),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8, None),
        ({QUOTA: "50000", PERIOD: "100000", "memory/memory.limit_in_bytes": "4096"}, 1, 4096),
        ({QUOTA: "-1", PERIOD: "100000"}, 8, None),
        ({}, 8, None),
    ],
)
def test_a_containers_limits_are_read(files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (available_cores(tmp_path), memory_limit(tmp_path)) == (cores, memory)
