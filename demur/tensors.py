"""The arrays that pass between modules, and the inputs and outputs of `model.onnx`."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

INPUT = "pixels"  # uint8 (N, height, width, channels)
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


OUTPUT_NAMES = [field.name for field in fields(Outputs)]
