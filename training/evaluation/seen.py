"""`seen.npz`: short hashes by which a bundle knows the images that it was made from."""

import io
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from service.core.errors import BundleError
from training.data.files import THUMBNAIL, likeness
from training.data.samples import Dataset, Sample

SEEN = "seen.npz"

_HASH_BYTES = 6  # Among a million images, a new one passes for seen once in 280 million times.


@dataclass(frozen=True)
class Seen:
    used: frozenset[int]  # To train, to choose or to set thresholds.
    test: frozenset[int]

    @classmethod
    def of(cls, dataset: Dataset, test: Sequence[Sample]) -> Self:
        return cls(hashes(set(dataset.samples) - set(test)), hashes(test))

    def including(self, samples: Iterable[Sample]) -> Self:
        return type(self)(self.used | hashes(samples), self.test)

    def to_bytes(self) -> bytes:
        """As the steps between sorted values, which compress."""
        used, test = (
            np.diff(np.array([0, *sorted(each)], np.int64)) for each in (self.used, self.test)
        )
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, used=used, test=test)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as steps:
                return cls(*(frozenset(steps[part].cumsum().tolist()) for part in ("used", "test")))
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise BundleError(f"The bundle's {SEEN} is damaged: {error}") from error


def hashes(samples: Iterable[Sample]) -> frozenset[int]:
    """Of pixels, so that an image is known under another name or in another lossless format."""
    return frozenset(
        int.from_bytes(each[:_HASH_BYTES]) for sample in samples for each in _likenesses(sample)
    )


def _likenesses(sample: Sample) -> list[bytes]:
    if isinstance(sample.source, Path):  # They were found when the file was first read.
        return [tie for tie in sample.ties if isinstance(tie, bytes)]
    return [likeness(sample.pixels(THUMBNAIL))]
