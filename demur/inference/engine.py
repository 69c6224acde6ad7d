"""Runs a graph that takes pixels, on any number of images.

The CPU takes any batch. CUDA gets a few fixed batch sizes, each bound to its own buffers and
replayed as a CUDA graph, all from one thread.
"""

import logging
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from demur.bundle.folder import locate, read_bundle
from demur.bundle.split import SplitGraph
from demur.errors import DemurError, DeviceError, InferenceError
from demur.inference.devices import (
    Device,
    DeviceChoice,
    available_cores,
    cpu_nodes_of,
    explained,
    has_cuda_driver,
    load_cuda,
    open_session,
    ort,
)
from demur.tensors import INPUT, Floats, Pixels, Precision

logger = logging.getLogger(__name__)

_TOLERANCE = 0.02  # Above half precision's rounding, and far below a stale or scrambled result.

Result = TypeVar("Result")

_SHARED_SESSIONS = weakref.WeakValueDictionary[tuple[str, int, bool], ort.InferenceSession]()


@dataclass(frozen=True)
class BatchPlan:
    """How one batch size runs."""

    cpu_nodes: Counter[str]  # The nodes that are not on the device, by operator.
    no_cuda_graph: str | None  # Why it is not replayed as a CUDA graph, if it is not.


class Engine:
    """Any thread may call it, and the arrays that it returns are the caller's own."""

    def __init__(
        self,
        graph: bytes | SplitGraph,
        device: DeviceChoice,
        max_batch: int,
        threads: int | None = None,
        always_pad: bool = False,
        precision: Precision = "fp32",
        spin: bool = False,
        light_head: bool = False,
    ) -> None:
        """With `always_pad`, the CPU takes CUDA's way too. That is slower, but tests it.

        A split graph's `light_head` runs on one thread, so that its engines hold it only once.
        """
        threads = threads or available_cores()
        runner: FixedBatches | _AnyBatch | _SharedBackbone | None = _on_cuda(
            graph, device, max_batch, threads, precision
        )
        self.device: Device = "cuda" if runner else "cpu"
        if not runner and always_pad:
            runner = FixedBatches(_fused(graph), "cpu", max_batch, threads)
        if not runner and isinstance(graph, SplitGraph):
            runner = _SharedBackbone(graph, threads, spin, light_head)
        self._runner = runner or _AnyBatch(_fused(graph), threads, spin)
        self.max_batch = max_batch
        self.output_names = self._runner.output_names

    def run(self, pixels: Pixels) -> dict[str, Floats]:
        """(N, height, width, channels) → each output by name, with N rows."""
        if len(pixels) <= self.max_batch:
            return self._run_batch(pixels)
        starts = range(0, len(pixels), self.max_batch)
        return concatenate(self._run_batch(pixels[at : at + self.max_batch]) for at in starts)

    def warm_up(self) -> dict[int, BatchPlan]:
        """Prepare each fixed batch size now, rather than at its first use, and say how it runs."""
        return self._runner.warm_up() if isinstance(self._runner, FixedBatches) else {}

    def _run_batch(self, pixels: Pixels) -> dict[str, Floats]:
        try:
            values = self._runner.run(pixels)
        except DeviceError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise InferenceError(f"The model failed: {error}") from error
        return dict(zip(self.output_names, values, strict=True))


class _AnyBatch:
    """On the CPU a new batch size costs nothing, and padding would."""

    def __init__(self, graph: bytes, threads: int, spin: bool) -> None:
        self._session = open_session(graph, "cpu", threads, spin=spin)
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, pixels: Pixels) -> list[Floats]:
        return list(self._session.run(None, {INPUT: pixels}))


class _SharedBackbone:
    """On the CPU. Its outputs are the head's, and then the backbone's."""

    def __init__(self, graph: SplitGraph, threads: int, spin: bool, light_head: bool) -> None:
        self._backbone = _shared_session(graph.backbone_id, graph.backbone, threads, spin)
        self._head = _shared_session(graph.head_id, graph.head, 1 if light_head else threads, False)
        self._taps = [output.name for output in self._backbone.get_outputs()]
        self.output_names: list[str] = [each.name for each in self._head.get_outputs()] + self._taps

    def run(self, pixels: Pixels) -> list[Floats]:
        taps = self._backbone.run(None, {INPUT: pixels})
        return [*self._head.run(None, dict(zip(self._taps, taps, strict=True))), *taps]


def _shared_session(name: str, graph: bytes, threads: int, spin: bool) -> ort.InferenceSession:
    """It is closed with the last engine that uses it."""
    if (session := _SHARED_SESSIONS.get((name, threads, spin))) is None:
        session = _SHARED_SESSIONS[name, threads, spin] = open_session(
            graph, "cpu", threads, spin=spin
        )
        session._model_bytes = None  # A second copy of the weights, kept to change providers.
    return session


def _fused(graph: bytes | SplitGraph) -> bytes:
    return b"".join(graph.pieces()) if isinstance(graph, SplitGraph) else graph


class FixedBatches:
    """Pads each batch to one of a few sizes, because CUDA plans each new size afresh.

    A size has its own session, opened when first needed.
    """

    def __init__(
        self,
        graph: bytes,
        device: Device,
        max_batch: int,
        threads: int,
        precision: Precision = "fp32",
    ) -> None:
        self._open = partial(open_session, graph, device, threads, tensor_cores=precision == "fp16")
        self._device = device
        self._sizes = padded_sizes(max_batch)
        self._sessions: dict[int, BoundSession] = {}
        self._plans: dict[int, BatchPlan] = {}
        self._no_cuda_graph = None if device == "cuda" else "The device is the CPU."
        self.output_names: list[str] = []
        weakref.finalize(self, DEVICE_THREAD.post, self._sessions.clear).atexit = False

        DEVICE_THREAD.call(partial(self._prepare, 1))
        if cpu_nodes := self._plans[1].cpu_nodes:
            logger.warning("These nodes run on the CPU, which slows CUDA: %s", listed(cpu_nodes))

    def run(self, pixels: Pixels) -> list[Floats]:
        return DEVICE_THREAD.call(partial(self._run, pixels))

    def warm_up(self) -> dict[int, BatchPlan]:
        for size in self._sizes:  # A job for each, so that another model's batches run between.
            DEVICE_THREAD.call(partial(self._prepare, size))
        return dict(sorted(self._plans.items()))

    def _run(self, pixels: Pixels) -> list[Floats]:
        size = next(size for size in self._sizes if size >= len(pixels))
        self._prepare(size)
        return self._sessions[size].run(pixels)

    def _prepare(self, size: int) -> None:
        if size not in self._sessions and self._no_cuda_graph is None:
            try:
                self._bind(size, capture=True)
            except DeviceError as error:
                self._no_cuda_graph = str(error)
        if size not in self._sessions:
            self._bind(size, capture=False)
            if self._device == "cuda":
                logger.warning("No CUDA graph for batches of %d. %s", size, self._no_cuda_graph)

    def _bind(self, size: int, capture: bool) -> None:
        session = self._open(size, capture)
        cpu_nodes = cpu_nodes_of(session, self._device)
        if capture and cpu_nodes:  # A replay would skip them.
            raise DeviceError(f"Some nodes run on the CPU: {listed(cpu_nodes)}.")
        try:
            self._sessions[size] = BoundSession(session, self._device)
        except DemurError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base.
            cause = explained(error)
            raise DeviceError(f"A batch of {size} fails on {self._device}: {cause}") from error
        self._plans[size] = BatchPlan(cpu_nodes, self._no_cuda_graph)
        self.output_names = [output.name for output in session.get_outputs()]


def padded_sizes(max_batch: int) -> list[int]:
    """The powers of four below `max_batch`, then `max_batch`: each costs a copy of the weights."""
    return [2**power for power in range(0, (max_batch - 1).bit_length(), 2)] + [max_batch]


def listed(nodes: Counter[str]) -> str:
    return ", ".join(f"{count} {operator}" for operator, count in nodes.most_common())


class BoundSession:
    """A warm session of one batch size. It serves one thread, as every run reuses its buffers."""

    def __init__(self, session: ort.InferenceSession, device: Device) -> None:
        [source] = session.get_inputs()
        self._session = session
        self._padded = np.zeros(source.shape, np.uint8)
        trial = np.random.default_rng(0).integers(0, 256, source.shape, np.uint8)
        expected = session.run(None, {INPUT: trial}, _unrecorded())

        allocate = ort.OrtValue.ortvalue_from_shape_and_type
        self._input = allocate(source.shape, np.uint8, device)
        self._outputs = [allocate(value.shape, value.dtype.type, device) for value in expected]
        self._binding = session.io_binding()
        self._binding.bind_ortvalue_input(INPUT, self._input)
        for output, buffer in zip(session.get_outputs(), self._outputs, strict=True):
            self._binding.bind_ortvalue_output(output.name, buffer)

        self.run(self._padded)  # A CUDA graph is recorded on these pixels, and replayed on others.
        if not all(map(_agree, self.run(trial), expected)):
            raise DeviceError("A run through the reused buffers differs from an ordinary run.")

    def run(self, pixels: Pixels) -> list[Floats]:
        """At most a batch of images → copies of their rows of each output."""
        count, shape = len(pixels), self._padded.shape
        if pixels.shape[1:] != shape[1:] or pixels.dtype != np.uint8:  # Copying would convert them.
            raise ValueError(
                f"it takes uint8 images of shape {shape[1:]}, not {pixels.dtype} {pixels.shape[1:]}"
            )
        if count < shape[0]:
            self._padded[:count], self._padded[count:] = pixels, 0
            pixels = self._padded
        self._input.update_inplace(pixels)
        self._session.run_with_iobinding(self._binding)
        return [buffer.numpy()[:count].copy() for buffer in self._outputs]


def _unrecorded() -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


def _agree(actual: Floats, expected: Floats) -> bool:
    return np.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


class DeviceThread:
    """The one thread of a process that talks to the GPU.

    onnxruntime keeps a CUDA graph for the thread that recorded it. And while it records one, no
    other thread may allocate, free or wait on the GPU, as the old model would during a reload. So
    sessions are opened, run and dropped here, one job at a time. It is not an executor, whose
    `submit` takes a lock and so cannot be called by a finaliser.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="demur-device", daemon=True)
        self._starting = threading.Lock()

    def call(self, job: Callable[[], Result]) -> Result:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        outcome: Future[Result] = Future()
        self.post(lambda: _settle(outcome, job))
        return outcome.result()

    def post(self, job: Callable[[], None]) -> None:
        """Does not wait. `job` must not raise."""
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            self._jobs.get()()


def _settle(outcome: Future[Result], job: Callable[[], Result]) -> None:
    try:
        outcome.set_result(job())
    except Exception as error:
        # Its frames hold sessions, which would then be dropped by whoever catches it.
        error.__cause__ = error.__context__ = None
        outcome.set_exception(error.with_traceback(None))


DEVICE_THREAD = DeviceThread()


def _on_cuda(
    graph: bytes | SplitGraph,
    choice: DeviceChoice,
    max_batch: int,
    threads: int,
    precision: Precision,
) -> FixedBatches | None:
    if choice == "cpu":
        return None
    try:
        load_cuda()
        return FixedBatches(_fused(graph), "cuda", max_batch, threads, precision)
    except DeviceError as error:
        if choice == "cuda":
            raise
        level = logging.WARNING if has_cuda_driver() else logging.INFO
        logger.log(level, "Taking the CPU. %s", str(error))
        return None


def try_cuda() -> None:
    """The process that `require_cuda` starts. A shipped model needs both cuDNN and cuBLAS."""
    try:
        Engine(read_bundle(locate(Path("mnist"))).graph, "cuda", max_batch=1, threads=1)
    except DeviceError as error:
        print(error)
        sys.exit(1)


def concatenate(batches: Iterable[Mapping[str, Floats]]) -> dict[str, Floats]:
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
