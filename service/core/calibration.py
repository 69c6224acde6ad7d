"""`calibration.npz`: the evidence from which every threshold is derived."""

import io
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from service.core.arrays import Floats, Integers, Mask, Pixels
from service.core.outputs import Outputs


@dataclass(frozen=True)
class Rows:
    """How the served graph scored each of n labelled images. Every array is (n,)."""

    predicted: Integers
    confidence: Floats
    total: Floats
    mean_entropy: Floats
    mean_kl: Floats
    ood_score: Floats
    label: Integers
    label_probability: Floats

    @classmethod
    def of(cls, outputs: Outputs, labels: Integers) -> Self:
        probabilities = outputs.probabilities
        return cls(
            predicted=probabilities.argmax(axis=1),
            confidence=probabilities.max(axis=1),
            total=outputs.total,
            mean_entropy=outputs.mean_entropy,
            mean_kl=outputs.mean_kl,
            ood_score=outputs.ood_score,
            label=labels,
            label_probability=probabilities[np.arange(len(labels)), labels],
        )

    def __len__(self) -> int:
        return len(self.predicted)

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.predicted != self.label)


@dataclass(frozen=True)
class Grid:
    """Candidate confidence thresholds, strict to loose, with what each did on validation."""

    thresholds: Floats
    accepted: Integers
    wrong: Integers

    @classmethod
    def of(cls, validation: Rows) -> Self:
        """Steps of 1% of the images, then of 0.25% where most errors lie; the last accepts all."""
        rejected = np.concatenate([np.arange(0.99, 0.105, -0.01), np.arange(0.1, 0.001, -0.0025)])
        candidates = np.quantile(validation.confidence, rejected, method="lower")
        thresholds = np.unique(np.append(candidates, 0))[::-1]
        passes = validation.confidence >= thresholds[:, None]
        return cls(thresholds, passes.sum(axis=1), (passes & validation.wrong).sum(axis=1))

    @property
    def validation_error(self) -> float:
        """Never zero: no error among n images counts as one."""
        return max(int(self.wrong[-1]), 1) / int(self.accepted[-1])


@dataclass(frozen=True)
class Probes:
    """Synthetic inputs with the outputs they gave where the thresholds were set."""

    pixels: Pixels
    probabilities: Floats
    ood_score: Floats


@dataclass(frozen=True)
class Calibration:
    rows: Rows
    grid: Grid
    probes: Probes

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {
            f"{section}.{name}": array
            for section, part in vars(self).items()
            for name, array in vars(part).items()
        }
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:

            def read(section: str, kind: Any) -> Any:
                return kind(**{f.name: arrays[f"{section}.{f.name}"] for f in fields(kind)})

            return cls(read("rows", Rows), read("grid", Grid), read("probes", Probes))
