"""One backbone with the heads fitted on it, scored from cached features and never exported."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from demur.data.cache import Cache, default_folder
from demur.data.options import DataOptions
from demur.data.samples import Dataset
from demur.data.sources import read_dataset
from demur.tensors import Floats
from demur.training.backbones.backbone import FeatureExtractor, Features
from demur.training.backbones.scratch import train_backbone
from demur.training.fit import make_repeatable
from demur.training.module.fitting import fit_head
from demur.training.module.head import outputs_of
from demur.training.module.multi_output import choose_recipes
from demur.training.options import FitOptions
from demur.training.splits import split


class Judged(NamedTuple):
    probabilities: Floats
    ood_score: Floats | None = None

    @property
    def entropy(self) -> Floats:
        return np.asarray(stats.entropy(self.probabilities, axis=1))


Method = Callable[[Features], Judged]


class Trial:
    def __init__(self, dataset: Dataset, options: FitOptions) -> None:
        make_repeatable(options.seed)
        cache = Cache(default_folder())
        self._options = options
        self.splits = split(dataset, "trained_here", options.seed)
        self.backbone = train_backbone(options, dataset, self.splits.train, cache)
        self.extract = FeatureExtractor(self.backbone, cache)

    def methods(self, published_heads: Sequence[int]) -> dict[str, Method]:
        demur, temperature = self._fit()
        return {
            "Backbone": _scaled(1),
            "Temperature scaled": _scaled(temperature),
            **{
                f"As published, {heads} heads": self._fit(recipe="thesis", heads=heads)[0]
                for heads in published_heads
            },
            "Demur": demur,
        }

    def _fit(self, **changes: object) -> tuple[Method, float]:
        options = self._options.model_copy(update=changes)
        recipes = choose_recipes(options, self.backbone, self.splits)
        fitted = fit_head(self.backbone, self.extract, self.splits, recipes, options.seed)

        def method(images: Features) -> Judged:
            outputs = outputs_of(fitted.head, *images.taps)
            return Judged(outputs.probabilities, outputs.ood_score if not changes else None)

        return method, fitted.backbone_temperature


def load(source: str) -> Dataset:
    return read_dataset(DataOptions(data=source))


def _scaled(temperature: float) -> Method:
    return lambda images: Judged(torch.softmax(images.logits / temperature, dim=1).numpy())
