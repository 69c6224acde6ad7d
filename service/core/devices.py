"""Opens an onnxruntime session on the device that was asked for, or says why it cannot."""

import ctypes
import logging
import math
import os
import sys
from pathlib import Path
from typing import Literal

from service.core.errors import BundleError, DeviceError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, on import.

import onnxruntime as ort

__all__ = ["Device", "DeviceChoice", "available_cores", "open_session", "ort"]

Device = Literal["cuda", "cpu"]
DeviceChoice = Literal["auto", "cuda", "cpu"]

logger = logging.getLogger(__name__)

_CUDA = "CUDAExecutionProvider"
# An exhaustive search makes each new batch size slow, and TF32 moves scores near a threshold.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}


def open_session(
    graph: bytes, choice: DeviceChoice, threads: int
) -> tuple[ort.InferenceSession, Device]:
    options = ort.SessionOptions()
    options.log_severity_level = 3  # Errors only: its warnings are about the graph's tidiness.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if choice != "cpu":
        try:
            return _open_on_cuda(graph, options), "cuda"
        except DeviceError as error:
            if choice == "cuda":
                raise
            logger.info("Taking the CPU. %s", error)
    try:
        return ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"]), "cpu"
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise BundleError(f"onnxruntime {ort.__version__} refuses the graph: {error}") from error


def available_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may use. onnxruntime's own count ignores a container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):  # No control group, or a quota of "max".
        return cores
    return min(cores, math.ceil(quota / period))


def _open_on_cuda(graph: bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    if _CUDA not in ort.get_available_providers():
        raise _no_cuda("this onnxruntime is built without it; install onnxruntime-gpu in its place")
    _check_driver()  # First, because the CUDA libraries cost seconds and hundreds of megabytes.
    ort.preload_dlls()
    try:
        session = ort.InferenceSession(graph, options, providers=[(_CUDA, _CUDA_OPTIONS)])
    except Exception as error:
        raise _no_cuda(f"onnxruntime could not start it ({error})") from error
    if _CUDA not in session.get_providers():  # onnxruntime falls back without raising.
        raise _no_cuda(
            "onnxruntime could not load CUDA 13 and cuDNN 9; install Demur's `cuda` extra, "
            "and check that the driver supports CUDA 13"
        )
    session.disable_fallback()
    return session


def _check_driver() -> None:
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
