"""Runs the frozen backbone over images, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from service.core.engine import Engine
from training.backbones.backbone import Backbone
from training.cache import Cache, fingerprint
from training.data.samples import Sample, chunks, label_indices, load_pixels
from training.errors import BackboneError
from training.export.surgery import TAPS
from training.progress import track


@dataclass(frozen=True)
class Features:
    """What the backbone makes of N labelled images."""

    features: Tensor  # (N, l): the input of its last layer.
    logits: Tensor  # (N, K)
    early: Tensor  # (N, E): channel means and RMS of its first layers.
    labels: Tensor  # (N,)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(*(tensor[rows] for tensor in vars(self).values()))

    @property
    def taps(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.features, self.logits, self.early

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


class Extractor:
    """Features come from onnxruntime, so all that is fitted on them sees the served numbers."""

    def __init__(self, backbone: Backbone, cache: Cache) -> None:
        graph = backbone.graph.SerializeToString()
        self._rule = backbone.preprocessing.rule
        self._classes = backbone.classes
        self._cache = cache
        self._engine = Engine(graph, backbone.device, backbone.lean_batch)
        blank = self._engine.run(np.zeros((1, *self._rule.shape), np.uint8))
        self._widths = [blank[name].shape[1] for name in TAPS]
        self._table = "features-" + fingerprint([graph, repr(self._rule), self._engine.device])

    def __call__(self, samples: Sequence[Sample], kind: str = "") -> Features:
        """`kind` says how the images were altered, for the progress bar."""
        rows = np.empty((len(samples), sum(self._widths)), np.float32)
        with self._cache.table(self._table) as table:
            missing = []
            for position, sample in enumerate(samples):
                if (cached := table.get(sample.digest)) is None:
                    missing.append(position)
                else:
                    rows[position] = np.frombuffer(cached, np.float32)
            batches = chunks(missing)
            description = f"Features of {len(missing):,} {kind} images".replace("  ", " ")
            for batch in track(batches, description) if len(batches) > 1 else batches:
                outputs = self._engine.run(load_pixels([samples[i] for i in batch], self._rule))
                rows[batch] = np.hstack([outputs[name] for name in TAPS])
                table.update({samples[i].digest: rows[i].tobytes() for i in batch})
        if not np.isfinite(rows).all():
            raise BackboneError(
                "The backbone gives NaN or infinity on these images. Check its weights, --mean "
                "and --std."
            )
        features, logits, early = torch.from_numpy(rows).split(self._widths, dim=1)
        labels = torch.from_numpy(label_indices(samples, self._classes))
        return Features(features, logits, early, labels)
