"""A bundle's record of the images that it was made from, and of its fair answers for them."""

import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from demur.bundle.folder import Manifest, read_extra
from demur.data.files import THUMBNAIL, pixel_hash
from demur.data.samples import Dataset, Sample
from demur.errors import BundleError
from demur.promises.evidence import Seen
from demur.tensors import OUTPUT_NAMES, Integers, Outputs, from_npz, to_npz

SEEN = "seen.npz"
OUT_OF_FOLD = "out-of-fold.npz"
NO_RECORD = (
    f"The bundle has no {SEEN}, the record of the images that it was made from. If any of these "
    "were among them, the figures flatter it."
)

_HASH_BYTES = 6  # Among a million images, a new one passes for seen once in 280 million times.


@dataclass(frozen=True)
class SeenImages:
    """`seen.npz`: short hashes of the images."""

    used: frozenset[int] = frozenset()  # By the fit: to train, to choose or to set thresholds.
    test: frozenset[int] = frozenset()
    recalibrated: frozenset[int] = frozenset()  # They only set thresholds, and may do so again.

    @classmethod
    def of(cls, dataset: Dataset, test: Sequence[Sample]) -> Self:
        return cls(hashes({*dataset.samples, *dataset.unclassed} - {*test}), hashes(test))

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Self:
        """Empty if the bundle has none."""
        try:
            steps = from_npz(data) if (data := read_extra(folder, manifest, SEEN)) else {}
            return cls(**{part: frozenset(steps[part].cumsum().tolist()) for part in steps})
        except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise BundleError(f"The bundle's {SEEN} is damaged: {error}") from error

    def to_bytes(self) -> bytes:
        """As the steps between sorted values, which compress."""
        return to_npz({k: np.diff([0, *sorted(each)]) for k, each in vars(self).items()})

    def how(self, known: frozenset[int]) -> Seen:
        if not known.isdisjoint(self.used):
            return Seen.BY_MODEL
        return Seen.NEVER if known.isdisjoint(self.recalibrated) else Seen.BY_THRESHOLDS


@dataclass(frozen=True)
class OutOfFoldAnswers:
    """`out-of-fold.npz`: a cross-fit's own images can be scored fairly by these alone."""

    keys: Integers  # A hash of each image.
    outputs: Outputs

    @classmethod
    def of(cls, samples: Sequence[Sample], outputs: Outputs) -> Self:
        return cls(np.array([min(hashes([each])) for each in samples]), outputs.without_members())

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Self | None:
        if not (data := read_extra(folder, manifest, OUT_OF_FOLD)):
            return None
        arrays = from_npz(data)
        return cls(arrays["keys"], Outputs(**{name: arrays[name] for name in OUTPUT_NAMES}))

    def to_bytes(self) -> bytes:
        return to_npz({"keys": self.keys, **vars(self.outputs)})

    def of_images(self, samples: Sequence[Sample]) -> tuple[list[Sample], Outputs]:
        """Those among `samples` that have an answer, and their answers."""
        by_key = {min(hashes([sample])): sample for sample in samples}
        rows = [row for row, key in enumerate(self.keys.tolist()) if key in by_key]
        return [by_key[key] for key in self.keys[rows].tolist()], self.outputs[rows]


def hashes(samples: Iterable[Sample]) -> frozenset[int]:
    """Of pixels, so that an image is known under another name or in another lossless format."""
    return frozenset(
        int.from_bytes(each[:_HASH_BYTES]) for sample in samples for each in pixel_hashes(sample)
    )


def pixel_hashes(sample: Sample) -> list[bytes]:
    if isinstance(sample.source, Path) or not sample.source.size:  # They were found at its reading.
        return [group_key for group_key in sample.group_keys if isinstance(group_key, bytes)]
    return [pixel_hash(sample.pixels(THUMBNAIL))]
