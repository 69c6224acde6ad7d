"""`calibration.npz`: the scored images from which every threshold is derived."""

import io
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from demur.tensors import Floats, Integers, Mask, Outputs, Pixels

UNLABELLED = -1


@dataclass(frozen=True)
class Rows:
    """How the served graph scored each of n images. `probabilities` is (n, K), the rest (n,)."""

    predicted: Integers
    confidence: Floats
    total: Floats
    mean_entropy: Floats
    mean_kl: Floats
    ood_score: Floats
    label: Integers
    label_probability: Floats
    probabilities: Floats

    @classmethod
    def of(cls, outputs: Outputs, labels: Integers) -> Self:
        probabilities = outputs.probabilities
        of_label = probabilities[np.arange(len(labels)), labels]
        return cls(
            predicted=probabilities.argmax(axis=1),
            confidence=probabilities.max(axis=1),
            total=outputs.total,
            mean_entropy=outputs.mean_entropy,
            mean_kl=outputs.mean_kl,
            ood_score=outputs.ood_score,
            label=labels,
            label_probability=np.where(labels == UNLABELLED, np.nan, of_label),
            probabilities=probabilities,
        )

    def __len__(self) -> int:
        return len(self.predicted)

    def __getitem__(self, which: slice | Mask | Integers) -> Self:
        return type(self)(**{name: values[which] for name, values in vars(self).items()})

    @property
    def wrong(self) -> Mask:
        return np.asarray(self.predicted != self.label)


@dataclass(frozen=True)
class ThresholdGrid:
    """Candidate confidence thresholds, strict to loose, with what each did on validation."""

    thresholds: Floats
    accepted: Integers
    wrong: Integers | Floats
    default_error: float  # The error rate to promise when none is asked for.
    rows_used: int = 0  # So many leading calibration rows were that validation, and cannot test it.
    version: int = 2  # Of the rules that `risk_control` applies. Format 1 keeps its thresholds.
    cross_fitted: bool = False  # The labelled rows are out-of-fold answers.

    @property
    def is_expected(self) -> bool:
        """Its errors follow from confidences, and were not counted."""
        return self.wrong.dtype.kind == "f"

    @classmethod
    def of(cls, validation: Rows) -> Self:
        """Steps of 1% of the images, then of 0.25% where most errors lie; the last accepts all."""
        return cls._over(validation.confidence, validation.wrong)

    @classmethod
    def expected_of(cls, calibration: Rows) -> Self:
        """From confidences alone, so that every label is left to test it."""
        return replace(
            cls._over(calibration.confidence, 1 - calibration.confidence), cross_fitted=True
        )

    @classmethod
    def _over(cls, confidence: Floats, errors: Mask | Floats) -> Self:
        rejected = np.concatenate([np.arange(0.99, 0.105, -0.01), np.arange(0.1, 0.001, -0.0025)])
        candidates = np.quantile(confidence, rejected, method="lower")
        thresholds = np.unique(np.append(candidates, confidence.min()))[::-1]
        passes = confidence >= thresholds[:, None]
        wrong = (passes * errors).sum(axis=1)
        # Never zero, which nothing could certify.
        error = max(float(wrong[-1]), 1) / len(confidence)
        return cls(thresholds, passes.sum(axis=1), wrong, default_error=error / 2)

    @staticmethod
    def part_size(images: int) -> int:
        return max(1, round(images / 5))

    @classmethod
    def from_part_of(cls, calibration: Rows, default_error: float) -> Self:
        """With no other validation images, the first fifth of the calibration rows serves."""
        used = cls.part_size(len(calibration))
        return replace(cls.of(calibration[:used]), default_error=default_error, rows_used=used)


@dataclass(frozen=True)
class Probes:
    """Synthetic inputs with the outputs they gave where the thresholds were set."""

    pixels: Pixels
    probabilities: Floats
    ood_score: Floats


@dataclass(frozen=True)
class Calibration:
    rows: Rows
    grid: ThresholdGrid
    probes: Probes
    earlier: Rows | None = None  # The last labelled rows, when `rows` have no labels.
    foreign: Rows | None = None  # Images of no class that came in the same traffic as `rows`.

    @property
    def labelled(self) -> Rows:
        return self.rows if self.earlier is None else self.earlier

    @property
    def traffic(self) -> Rows:
        """All that a reviewer could be sent."""
        if self.foreign is None:
            return self.rows
        pairs = zip(vars(self.rows).values(), vars(self.foreign).values(), strict=True)
        return Rows(*map(np.concatenate, pairs))

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {
            f"{section}.{name}": array
            for section, part in vars(self).items()
            if part is not None
            for name, array in vars(part).items()
        }
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data), allow_pickle=False) as stored:
            arrays = {"grid.version": np.array(1), "grid.cross_fitted": np.array(False), **stored}

            def read(section: str, kind: Any) -> Any:
                values = {f.name: arrays[f"{section}.{f.name}"] for f in fields(kind)}
                return kind(**{name: x if x.ndim else x.item() for name, x in values.items()})

            optional = {
                name: read(name, Rows)
                for name in ("earlier", "foreign")
                if f"{name}.label" in arrays
            }
            return cls(
                read("rows", Rows), read("grid", ThresholdGrid), read("probes", Probes), **optional
            )
