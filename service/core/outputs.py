"""The interface of `model.onnx`."""

from dataclasses import dataclass, fields

import numpy as np

from service.core.arrays import Floats, Mask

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

    def finite(self) -> Mask:
        """(N,): whether all of an image's outputs are numbers."""
        rows = [values.reshape(len(values), -1) for values in vars(self).values()]
        return np.asarray(np.isfinite(np.hstack(rows)).all(axis=1))


OUTPUT_NAMES = [field.name for field in fields(Outputs)]
