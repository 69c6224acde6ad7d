"""Finds the normalisation and channel order of a model that states none, by a trial."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, get_args

import torch
from torch import Tensor
from torch.nn import functional

from demur.data.samples import Sample
from demur.errors import BackboneError
from demur.terminal import warn
from demur.training.backbones.backbone import (
    IMAGENET,
    Features,
    Pretrained,
    data_channels,
    data_statistics,
    logit_distance,
)
from demur.training.backbones.classes import REORDERING_GAIN, BackboneCheck
from demur.training.graph.surgery import Preprocessing
from demur.training.options import ChannelOrder

Run = Callable[[Preprocessing, Sequence[Sample]], Features]

FIRST_ROUND = 64  # Images. Only the candidates that they do not rule out see the others.
# Too large an input makes a model surer, so confidence past 80% counts for nothing.
LOSS_RANGE = (-math.log(0.8), 3.0)
CLEAR_LEAD = 0.01  # In that loss, beyond two standard errors.
MAX_MARGIN = 100  # No training leaves the first logit so far above the second.
ALIKE = 0.3  # Candidates whose logits are nearer than this are as good as one.

_RAW = [1 / 255]  # The deviation that leaves pixels in 0…255.
_CAFFE = ([103.939 / 255, 116.779 / 255, 123.68 / 255], _RAW)  # Blue first. Keras has it too.


def candidates_for(model: Pretrained, samples: Sequence[Sample]) -> list[Preprocessing]:
    """What the model or a flag states, with each usual value of what is left open."""
    rule, is_colour = model.rule, model.rule.channels == 3
    orders: Sequence[ChannelOrder] = [model.channel_order or "rgb"]
    if not model.channel_order and is_colour and data_channels(samples, rule.bit_depth) == 3:
        orders = get_args(ChannelOrder)
    if model.mean or model.std:
        return [Preprocessing(rule, model.mean or [0], model.std or [1], each) for each in orders]
    mean, std = data_statistics(samples, rule)
    candidates = []
    for order in orders:
        own = (mean, std) if order == "rgb" else (mean[::-1], std[::-1])
        usual = [([0.0], [1.0]), own, ([0.5], [0.5]), ([0.0], _RAW)]
        usual = [IMAGENET] * is_colour + usual + [_CAFFE] * (is_colour and order == "bgr")
        candidates += [Preprocessing(rule, *pair, order) for pair in usual]
    return candidates


@dataclass(frozen=True)
class _Trial:
    preprocessing: Preprocessing
    logits: Tensor
    losses: Tensor  # Of each image.

    @classmethod
    def of(cls, preprocessing: Preprocessing, outputs: Features, reorder: bool) -> Self:
        labels = outputs.labels
        if reorder:
            labels = torch.from_numpy(BackboneCheck.of(outputs).best_order).argsort()[labels]
        losses = functional.cross_entropy(outputs.logits, labels, reduction="none")
        return cls(preprocessing, outputs.logits, losses.clamp(*LOSS_RANGE))

    @property
    def is_plausible(self) -> bool:
        first, second = self.logits.topk(2).values.T
        return bool((first - second).median() < MAX_MARGIN)

    def beats(self, other: "_Trial") -> bool:
        gains = other.losses - self.losses
        return bool(gains.mean() - 2 * gains.std() / len(gains) ** 0.5 > CLEAR_LEAD)


def choose(
    candidates: Sequence[Preprocessing], run: Run, images: Sequence[Sample]
) -> tuple[Preprocessing, list[Preprocessing]]:
    """The best, and those that do as well although the model answers otherwise on them.

    Blue first is rare, so it has to win clearly.
    """
    for part in (images[:FIRST_ROUND], images):
        if len(candidates) == 1:
            return candidates[0], []
        outputs = [run(each, part) for each in candidates]
        checks = list(map(BackboneCheck.of, outputs))
        gain = max(c.best_accuracy for c in checks) - max(c.accuracy for c in checks)
        reorder = gain > REORDERING_GAIN  # The classes' order is wrong, which is reported later.
        trials = [_Trial.of(*pair, reorder) for pair in zip(candidates, outputs, strict=True)]
        trials.sort(key=lambda trial: float(trial.losses.mean()))
        trials = _unbeaten([each for each in trials if each.is_plausible] or trials)
        candidates = [each.preprocessing for each in trials]
    best = min(trials, key=lambda trial: trial.preprocessing.channel_order == "bgr")
    rivals = [each for each in trials if logit_distance(each.logits, best.logits) > ALIKE]
    return best.preprocessing, [each.preprocessing for each in rivals]


def _unbeaten(best_first: list[_Trial]) -> list[_Trial]:
    return [each for each in best_first if not best_first[0].beats(each)]


def report_choice(model: Pretrained, best: Preprocessing, rivals: Sequence[Preprocessing]) -> None:
    if same_order := [each for each in rivals if each.channel_order == best.channel_order]:
        raise BackboneError(
            "The model states no normalisation, and a trial cannot tell which it takes: it does as "
            f"well with {best.flags} as with {same_order[0].flags}. Give the --mean and --std of "
            "its training, for pixels in 0…1."
        )
    if not (model.mean or model.std):
        warn(
            f"the model states no normalisation. Of the usual ones, it does best with "
            f"{best.flags}. If you know the right one, give it."
        )
    elif best.channel_order != (model.channel_order or "rgb"):
        warn("the model does clearly better with blue first, and gets that. See --channel-order.")
    if rivals:
        warn(
            "a trial cannot tell whether the model takes red or blue first, so it gets red. If it "
            "was trained through OpenCV or Caffe, give --channel-order bgr."
        )
