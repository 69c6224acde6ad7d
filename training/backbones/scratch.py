"""Backbones that Demur trains itself: `lenet5` and `wrn-D-K`."""

import math
import re
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryFile

import numpy as np
import torch
from torch import nn

from service.core.arrays import Pixels
from service.core.images import DecodeRule
from training.backbones.backbone import Backbone, export_network
from training.backbones.networks import LeNet5, WideResNet
from training.backbones.preprocessing import (
    Preprocessing,
    data_channels,
    data_statistics,
    overridden,
)
from training.backbones.schedule import BATCH, Schedule, train_network
from training.cache import Cache, fingerprint
from training.data.samples import Dataset, Sample, chunks, label_indices, load_pixels
from training.errors import BackboneError
from training.export.surgery import expose
from training.options import FitOptions

_WRN = re.compile(r"wrn-(\d+)-(\d+)")


def is_own_architecture(spec: str) -> bool:
    return spec == "lenet5" or bool(_WRN.fullmatch(spec))


def trains_from_scratch(options: FitOptions) -> bool:
    return is_own_architecture(options.backbone) and options.weights is None


def own_rule(options: FitOptions, samples: Sequence[Sample]) -> DecodeRule:
    height, width = options.input_size or ((28, 28) if options.backbone == "lenet5" else (32, 32))
    if min(height, width) < 16:
        raise BackboneError(f"{options.backbone} needs a --size of at least 16.")
    rule = DecodeRule(width=width, height=height, channels=data_channels(samples))
    return overridden(rule, options, samples)


def build_network(spec: str, rule: DecodeRule, classes: int) -> nn.Module:
    if not (match := _WRN.fullmatch(spec)):
        return LeNet5(rule.shape, classes)
    depth, widening = map(int, match.groups())
    if depth < 10 or depth % 6 != 4 or widening < 1:
        raise BackboneError(
            f"There is no {spec}: the depth is 10, 16, 22, 28, … and the width at least 1."
        )
    return WideResNet(depth, widening, rule.channels, classes)


def train_backbone(
    options: FitOptions, dataset: Dataset, train: Sequence[Sample], cache: Cache
) -> Backbone:
    rule, classes = own_rule(options, train), dataset.classes
    mean, std = data_statistics(train, rule)
    preprocessing = Preprocessing(rule, options.mean or mean, options.std or std)
    labels = label_indices(train, classes)
    schedule = _schedule(
        options,
        len(train),
        flip=rule.channels == 3 and dataset.name != "svhn" and not options.no_flip,
    )
    torch.manual_seed(options.seed)
    network = build_network(options.backbone, rule, len(classes))
    recipe = repr((network, preprocessing, schedule, BATCH))
    key = fingerprint([recipe, labels.tobytes(), *(sample.digest for sample in train)])
    load = partial(_on_disk, train, rule, cache)
    train_network(network, load, labels, preprocessing, schedule, cache, f"{key}.safetensors")
    classifier = export_network(network, preprocessing, train, cache)
    graph = expose(classifier.graph, preprocessing, options.features)
    return Backbone(graph, preprocessing, classes, classifier.weights, "trained_here")


def _schedule(options: FitOptions, images: int, flip: bool) -> Schedule:
    if options.backbone == "lenet5":
        enough = max(12, math.ceil(1000 / max(1, images // BATCH)))
        return Schedule(options.epochs or enough, 0.05, shift=2, flip=False, seed=options.seed)
    return Schedule(options.epochs or 200, 0.1, shift=4, flip=flip, seed=options.seed)


def _on_disk(samples: Sequence[Sample], rule: DecodeRule, cache: Cache) -> Pixels:
    """The images decoded once, into a file that vanishes with the array."""
    with TemporaryFile(dir=cache.folder) as file:
        for chunk in chunks(samples):
            file.write(load_pixels(chunk, rule).tobytes())
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=(len(samples), *rule.shape))
