"""What this machine offers: its cores, its memory, and onnxruntime sessions on the CPU or CUDA."""

import ctypes
import io
import math
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Literal

from demur.errors import BundleError, DeviceError
from demur.tensors import BATCH, Precision

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, on import.

import onnxruntime as ort

__all__ = ["ort"]  # The other modules take it from here, so that the setting above holds.


Device = Literal["cuda", "cpu"]
DeviceChoice = Literal["auto", "cuda", "cpu"]

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}  # Or each new batch size is slow to start.
_INSTALL = "install Demur's `cuda` extra, and check that the driver supports CUDA 13"
_COVERED = "onnxruntime's wheel covers compute capabilities 7.5 to 9.0 and 12.0"
_TRIAL = "from demur.inference.engine import try_cuda; try_cuda()"

_CONTROL_GROUP = Path("/sys/fs/cgroup")

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def open_session(
    graph: bytes,
    device: Device,
    threads: int,
    batch: int | None = None,
    capture: bool = False,
    tensor_cores: bool = False,
    spin: bool = False,
) -> ort.InferenceSession:
    """`batch` fixes the batch size, which folds away the shape nodes that CUDA leaves to the CPU.

    With `capture`, CUDA records the first run as a CUDA graph, and replays that ever after.

    Without `tensor_cores` there is no TF32, which moves fp32 scores near a threshold. But
    onnxruntime then keeps fp16 convolutions off the Tensor Cores too.

    With `spin`, threads stay awake between the nodes of a run. That suits idle cores only.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 3  # Errors only: its warnings are about the graph's tidiness.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if batch:
        options.add_free_dimension_override_by_name(BATCH, batch)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if device == "cuda":
        return _open_on_cuda(graph, options, capture, tensor_cores)
    try:
        return ort.InferenceSession(graph, options, providers=[_PROVIDERS["cpu"]])
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise BundleError(f"onnxruntime {ort.__version__} refuses the graph: {error}") from error


def device_for(choice: DeviceChoice, precision: Precision) -> DeviceChoice:
    """The CUDA provider would imitate int8 in float, which is slower and rounds differently."""
    return "cpu" if (choice, precision) == ("auto", "int8") else choice


def cpu_nodes_of(session: ort.InferenceSession, device: Device) -> Counter[str]:
    """By operator, the nodes that a session of a fixed batch does not run on `device`."""
    parts = session.get_provider_graph_assignment_info()
    elsewhere = [part for part in parts if part.ep_name != _PROVIDERS[device]]
    return Counter(node.op_type for part in elsewhere for node in part.get_nodes())


def has_cuda_driver() -> bool:
    """Whether a driver sees a GPU. It loads none of CUDA's large libraries."""
    try:
        _check_driver()
    except DeviceError:
        return False
    return True


def load_cuda() -> None:
    """Load CUDA's libraries. Only a session that runs shows whether they suit the GPU."""
    _check_driver()  # First, because the CUDA libraries cost seconds and hundreds of megabytes.
    with redirect_stdout(io.StringIO()):  # It prints its failures, which opening a session repeats.
        ort.preload_dlls()


def require_cuda() -> None:
    """Say why a model does not run on CUDA here, if it does not."""
    _check_driver()
    if failure := _trial_failure():
        raise DeviceError(failure)


def can_use_cuda() -> bool:
    try:
        require_cuda()
    except DeviceError:
        return False
    return True


@cache
def _trial_failure() -> str | None:
    """In a process of its own: one that has used the GPU holds some of its memory until it ends."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-c", _TRIAL]
    trial = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    if trial.returncode == 0:
        return None
    crash = f"a trial ended with status {trial.returncode}: {trial.stderr.strip()[-300:]}"
    return trial.stdout.strip() or str(_no_cuda(crash))


def explained(error: Exception) -> str:
    """CUDA's own words name neither a GPU of the wrong generation, nor the remedy."""
    if re.search("no ?kernel ?image|ARCH_MISMATCH|PTX", str(error), re.IGNORECASE):
        return f"{error} ({_COVERED})"
    if re.search("libcudnn|cudnn64|driver version", str(error), re.IGNORECASE):
        return f"{error} ({_INSTALL})"
    return str(error)


def _open_on_cuda(
    graph: bytes, options: ort.SessionOptions, capture: bool, tensor_cores: bool
) -> ort.InferenceSession:
    switches = {"enable_cuda_graph": str(int(capture)), "use_tf32": str(int(tensor_cores))}
    provider = _PROVIDERS["cuda"], _CUDA_OPTIONS | switches
    try:
        session = ort.InferenceSession(graph, options, providers=[provider], enable_fallback=False)
    except Exception as error:
        cause = explained(error)
        raise DeviceError(f"onnxruntime could not open the model on CUDA: {cause}") from error
    if _PROVIDERS["cuda"] not in session.get_providers():  # It falls back without raising.
        raise _no_cuda(f"onnxruntime could not load CUDA 13 and cuDNN 9; {_INSTALL}")
    return session


def _check_driver() -> None:
    if _PROVIDERS["cuda"] not in ort.get_available_providers():
        raise _no_cuda("this onnxruntime is built without it; install onnxruntime-gpu in its place")
    library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        raise _no_cuda(
            f"the NVIDIA driver ({library}) is not installed, or not passed to this container"
        ) from None
    if status := driver.cuInit(0):
        raise _no_cuda(f"the NVIDIA driver finds no usable GPU (cuInit gave error {status})")


def _no_cuda(cause: str) -> DeviceError:
    return DeviceError(f"CUDA is unavailable: {cause}.")


def available_cores(group: Path = _CONTROL_GROUP) -> int:
    """The cores that this process may use. onnxruntime's own count ignores a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    version_1 = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"
    match _numbers(group, "cpu.max") or _numbers(group, *version_1):
        case [quota, period] if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def memory_limit(group: Path = _CONTROL_GROUP) -> int | None:
    """In bytes."""
    limits = _numbers(group, "memory.max") or _numbers(group, "memory/memory.limit_in_bytes")
    return limits[0] if limits else None


def _numbers(group: Path, *files: str) -> list[int]:
    try:
        return [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):  # No control group, or a limit of "max".
        return []


def return_large_blocks_to_the_system() -> None:
    """Left alone, glibc learns to keep image-sized blocks, in a separate heap for each thread."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * 2**20)
