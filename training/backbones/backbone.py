"""A frozen classifier, in the one form that the rest of a fit knows."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import safetensors.torch
import torch
from torch import nn

from training.backbones.preprocessing import Preprocessing
from training.data.samples import Sample, load_pixels, spread
from training.export.checks import MAX_BATCH, check_classifier
from training.export.convert import to_onnx
from training.export.surgery import expose


@dataclass(frozen=True)
class Backbone:
    graph: onnx.ModelProto  # `pixels` → `features`, `logits`, `early`
    preprocessing: Preprocessing
    classes: list[str]
    weights: dict[str, bytes]  # Files for the bundle, by name.
    max_batch: int = MAX_BATCH
    needs_last_layer: bool = False  # Its own logits are not about `classes`.


def from_network(
    network: nn.Module, preprocessing: Preprocessing, classes: list[str], samples: Sequence[Sample]
) -> Backbone:
    network.cpu().eval()
    pixels = load_pixels(spread(samples, MAX_BATCH), preprocessing.rule)
    images = torch.from_numpy(preprocessing.normalise(pixels))
    classifier = to_onnx(network, {"images": images}, ["logits"])
    check_classifier(classifier, network, images)
    graph = expose(classifier, preprocessing)
    return Backbone(graph, preprocessing, classes, {"backbone.safetensors": weights_file(network)})


def weights_file(network: nn.Module) -> bytes:
    state = network.state_dict()
    return safetensors.torch.save({name: state[name].contiguous().clone() for name in state})
