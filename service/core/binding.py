"""A session of one batch size, bound to buffers that stay where they are on its device."""

import numpy as np

from service.core.arrays import Floats, Pixels
from service.core.devices import Device, ort
from service.core.errors import DeviceError
from service.core.outputs import INPUT

_TOLERANCE = 0.02  # Above half precision's rounding, and far below a stale or scrambled result.


class BoundSession:
    """Warm when made. It serves one thread, since every run uses the same buffers."""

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
