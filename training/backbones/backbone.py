"""A frozen classifier, in the one form that the rest of a fit knows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from service.core.devices import DeviceChoice, Precision, suited
from training.backbones.preprocessing import Preprocessing
from training.backbones.pretrained import FirstOutput
from training.cache import Cache, fingerprint
from training.data.samples import Sample, load_pixels, spread
from training.data.splits import Exposure
from training.errors import BackboneError, ExportError
from training.export.checks import MAX_BATCH, check_classifier
from training.export.convert import to_onnx
from training.progress import say


@dataclass(frozen=True)
class Classifier:
    """A model as ONNX, with its own input and output."""

    graph: onnx.ModelProto
    weights: dict[str, bytes]  # Files for the bundle, by name.
    max_batch: int = MAX_BATCH

    @property
    def output(self) -> str:
        return self.graph.graph.output[0].name


@dataclass(frozen=True)
class Backbone:
    graph: onnx.ModelProto  # `pixels` → `features`, `logits`, `early`
    preprocessing: Preprocessing
    classes: list[str]
    weights: dict[str, bytes]
    exposure: Exposure
    max_batch: int = MAX_BATCH
    needs_last_layer: bool = False  # Its own logits are not about `classes`.
    precision: Precision = "fp32"

    @property
    def device(self) -> DeviceChoice:
        """Where the service would run it."""
        return suited("auto", self.precision)

    @property
    def lean_batch(self) -> int:
        """Large images gain little from large batches, and their activations cost memory."""
        rule = self.preprocessing.rule
        return max(1, min(self.max_batch, 400_000 // (rule.width * rule.height)))


def export_network(
    network: nn.Module, preprocessing: Preprocessing, samples: Sequence[Sample], cache: Cache
) -> Classifier:
    wrapped = FirstOutput(network.cpu().float()).eval()
    weights = weights_file(network)
    pixels = load_pixels(spread(samples, 4), preprocessing.rule)
    images = torch.from_numpy(preprocessing.normalise(pixels))
    expected = _run(wrapped, images)
    files = {"backbone.safetensors": weights}
    name = fingerprint([weights, repr((network, images.shape[1:])), torch.__version__]) + ".onnx"
    if cached := cache.read(name):
        with suppress(ExportError):  # The code behind the same weights may have changed.
            graph = onnx.load_from_string(cached)
            check_classifier(graph, images.numpy(), expected.numpy(), largest=3)
            return Classifier(graph, files)
    say("Exporting the backbone…")
    graph = to_onnx(wrapped, {"images": images}, ["logits"])
    check_classifier(graph, images.numpy(), expected.numpy(), MAX_BATCH)
    cache.write(name, graph.SerializeToString())
    return Classifier(graph, files)


def weights_file(network: nn.Module) -> bytes:
    state = network.state_dict()
    return safetensors.torch.save({name: state[name].contiguous().clone() for name in state})


@torch.no_grad()
def _run(network: nn.Module, images: Tensor) -> Tensor:
    try:
        return torch.as_tensor(network(images))
    except Exception as error:  # The user's code.
        raise BackboneError(
            f"The model fails on a batch of shape {tuple(images.shape)}: {error}. Is --size right?"
        ) from error
