"""Runs a graph at a few batch sizes only, because CUDA plans each new size afresh."""

import logging
import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial

from service.core.arrays import Floats, Pixels
from service.core.binding import BoundSession
from service.core.device_thread import DEVICE_THREAD
from service.core.devices import Device, open_session, stray_nodes
from service.core.errors import DemurError, DeviceError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """How one batch size runs."""

    strays: Counter[str]  # The nodes that are not on the device, by operator.
    no_cuda_graph: str | None  # Why it is not replayed as a CUDA graph, if it is not.


class FixedBatches:
    """Pads each batch to the next size. A size has its own session, opened when first needed."""

    def __init__(self, graph: bytes, device: Device, max_batch: int, threads: int) -> None:
        self._open = partial(open_session, graph, device, threads)
        self._device = device
        self._sizes = padded_sizes(max_batch)
        self._sessions: dict[int, BoundSession] = {}
        self._plans: dict[int, Plan] = {}
        self._no_cuda_graph = None if device == "cuda" else "The device is the CPU."
        self.output_names: list[str] = []
        weakref.finalize(self, DEVICE_THREAD.post, self._sessions.clear).atexit = False

        DEVICE_THREAD.call(partial(self._prepare, 1))
        if strays := self._plans[1].strays:
            logger.warning("These nodes run on the CPU, which slows CUDA: %s", listed(strays))

    def run(self, pixels: Pixels) -> list[Floats]:
        return DEVICE_THREAD.call(partial(self._run, pixels))

    def warm_up(self) -> dict[int, Plan]:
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
        strays = stray_nodes(session, self._device)
        if capture and strays:  # A replay would skip them.
            raise DeviceError(f"Some nodes run on the CPU: {listed(strays)}.")
        try:
            self._sessions[size] = BoundSession(session, self._device)
        except DemurError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise DeviceError(f"A batch of {size} fails on {self._device}: {error}") from error
        self._plans[size] = Plan(strays, self._no_cuda_graph)
        self.output_names = [output.name for output in session.get_outputs()]


def padded_sizes(max_batch: int) -> list[int]:
    """The powers of four below `max_batch`, then `max_batch`: each costs a copy of the weights."""
    return [2**power for power in range(0, (max_batch - 1).bit_length(), 2)] + [max_batch]


def listed(nodes: Counter[str]) -> str:
    return ", ".join(f"{count} {operator}" for operator, count in nodes.most_common())
