"""Runs a graph that takes pixels, on any number of images."""

from collections.abc import Iterable, Mapping

import numpy as np

from service.core.arrays import Floats, Pixels
from service.core.devices import DeviceChoice, available_cores, open_session
from service.core.errors import InferenceError
from service.core.outputs import INPUT


class Engine:
    def __init__(
        self, graph: bytes, device: DeviceChoice, max_batch: int, threads: int | None = None
    ) -> None:
        self._session, self.device = open_session(graph, device, threads or available_cores())
        self.max_batch = max_batch
        self.output_names = [output.name for output in self._session.get_outputs()]
        # On CUDA every new batch size is planned afresh, so batches are padded to a few sizes.
        self.padded_sizes = padded_sizes(max_batch) if self.device == "cuda" else []

    def run(self, pixels: Pixels) -> dict[str, Floats]:
        """(N, height, width, channels) → each output by name, with N rows."""
        if len(pixels) <= self.max_batch:
            return self._run_batch(pixels)
        starts = range(0, len(pixels), self.max_batch)
        return concatenate(self._run_batch(pixels[at : at + self.max_batch]) for at in starts)

    def warm_up(self, shape: tuple[int, int, int]) -> None:
        for size in self.padded_sizes:
            self.run(np.zeros((size, *shape), np.uint8))

    def _run_batch(self, pixels: Pixels) -> dict[str, Floats]:
        count = len(pixels)
        size = next((size for size in self.padded_sizes if size >= count), count)
        if size > count:
            pixels = np.pad(pixels, [(0, size - count), (0, 0), (0, 0), (0, 0)])
        try:
            values = self._session.run(None, {INPUT: pixels})
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise InferenceError(f"The model failed: {error}") from error
        return {name: value[:count] for name, value in zip(self.output_names, values, strict=True)}


def padded_sizes(max_batch: int) -> list[int]:
    """The powers of two below `max_batch`, then `max_batch`."""
    return [2**power for power in range((max_batch - 1).bit_length())] + [max_batch]


def concatenate(batches: Iterable[Mapping[str, Floats]]) -> dict[str, Floats]:
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
