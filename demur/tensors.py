"""The arrays that pass between modules, and the inputs and outputs of `model.onnx`."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Precision = Literal["fp32", "fp16", "int8"]

INPUT = "pixels"  # uint8 (N, height, width, channels)
ANOMALY_MAP = "anomaly_map"  # (N, rows, columns): an inspection's output beside `Outputs`.
BATCH = "batch"  # The name of N, in the input and in every output.


@dataclass(frozen=True)
class Outputs:
    """The graph's outputs, by name, for N images, K classes, M members and C OOD components."""

    probabilities: Floats  # (N, K)
    member_probabilities: Floats  # (N, M, K)
    total: Floats  # (N,)
    mean_entropy: Floats  # (N,)
    mean_kl: Floats  # (N,)
    variance: Floats  # (N,)
    member_weights: Floats  # (N, M)
    ood_score: Floats  # (N,)
    ood_components: Floats  # (N, C)
    backbone_logits: Floats  # (N, K)

    def __getitem__(self, rows: Sequence[int]) -> Self:
        return type(self)(*(values[list(rows)] for values in vars(self).values()))

    def without_members(self) -> Self:
        return replace(self, member_probabilities=self.member_probabilities[:, :0].copy())

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


OUTPUT_NAMES = [field.name for field in fields(Outputs)]


def to_npz(arrays: Mapping[str, Any], compressed: bool = True) -> bytes:
    """Features are many and barely shrink, so they are not worth compressing."""
    save = np.savez_compressed if compressed else np.savez
    save(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def from_npz(data: bytes) -> dict[str, Any]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)
