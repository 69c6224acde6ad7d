"""Runs a graph that takes pixels, on any number of images."""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from service.core.arrays import Floats, Pixels
from service.core.devices import Device, DeviceChoice, has_cuda_driver, open_session, require_cuda
from service.core.errors import DeviceError, InferenceError
from service.core.fixed_batches import FixedBatches, Plan
from service.core.outputs import INPUT
from service.core.quotas import available_cores

logger = logging.getLogger(__name__)


class Engine:
    """Any thread may call it, and the arrays that it returns are the caller's own."""

    def __init__(
        self,
        graph: bytes,
        device: DeviceChoice,
        max_batch: int,
        threads: int | None = None,
        always_pad: bool = False,
    ) -> None:
        """With `always_pad`, the CPU takes CUDA's way too. That is slower, but tests it."""
        threads = threads or available_cores()
        runner: FixedBatches | _AnyBatch | None = _on_cuda(graph, device, max_batch, threads)
        self.device: Device = "cuda" if runner else "cpu"
        if not runner and always_pad:
            runner = FixedBatches(graph, "cpu", max_batch, threads)
        self._runner = runner or _AnyBatch(graph, threads)
        self.max_batch = max_batch
        self.output_names = self._runner.output_names

    def run(self, pixels: Pixels) -> dict[str, Floats]:
        """(N, height, width, channels) → each output by name, with N rows."""
        if len(pixels) <= self.max_batch:
            return self._run_batch(pixels)
        starts = range(0, len(pixels), self.max_batch)
        return concatenate(self._run_batch(pixels[at : at + self.max_batch]) for at in starts)

    def warm_up(self) -> dict[int, Plan]:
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

    def __init__(self, graph: bytes, threads: int) -> None:
        self._session = open_session(graph, "cpu", threads)
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, pixels: Pixels) -> list[Floats]:
        return list(self._session.run(None, {INPUT: pixels}))


def _on_cuda(
    graph: bytes, choice: DeviceChoice, max_batch: int, threads: int
) -> FixedBatches | None:
    if choice == "cpu":
        return None
    try:
        require_cuda()
        return FixedBatches(graph, "cuda", max_batch, threads)
    except DeviceError as error:
        if choice == "cuda":
            raise
        level = logging.WARNING if has_cuda_driver() else logging.INFO
        logger.log(level, "Taking the CPU. %s", str(error))
        return None


def concatenate(batches: Iterable[Mapping[str, Floats]]) -> dict[str, Floats]:
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
