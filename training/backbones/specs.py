"""Loads the trained model that `--backbone` names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from service.core.images import DecodeRule
from training.backbones.checkpoints import with_weights
from training.backbones.factories import build_from_factory, input_channels
from training.backbones.huggingface import load_huggingface
from training.backbones.libraries import load_timm, load_torchvision
from training.backbones.onnx_files import input_shape, read_onnx
from training.backbones.preprocessing import data_channels, data_size, overridden
from training.backbones.pretrained import Pretrained
from training.backbones.scratch import build_network, is_own_architecture, own_rule
from training.data.samples import Dataset, Sample
from training.errors import BackboneError
from training.options import FitOptions
from training.progress import say


def load_pretrained(
    options: FitOptions, dataset: Dataset, network: Pretrained | None = None
) -> Pretrained:
    """The model's own configuration, with the user's flags laid over it."""
    say(f"Loading {options.backbone}…")
    own = network or _load(options, dataset)
    return replace(
        own,
        rule=overridden(own.rule, options, dataset.samples),
        mean=options.mean or own.mean,
        std=options.std or own.std,
    )


def describe_network(
    network: nn.Module, options: FitOptions, samples: Sequence[Sample]
) -> Pretrained:
    """For a bare torch module, which says nothing of its input but the channels."""
    return Pretrained(network, _rule_for(None, None, input_channels(network), options, samples))


def _load(options: FitOptions, dataset: Dataset) -> Pretrained:
    spec, weights, classes = options.backbone, options.weights, len(dataset.classes)
    library, colon, name = spec.partition(":")
    if spec.lower().endswith(".onnx"):
        if weights:
            raise BackboneError("An ONNX file holds its own weights: leave --weights out.")
        model = read_onnx(Path(spec).expanduser())
        return Pretrained(model, _rule_for(*input_shape(model), options, dataset.samples))
    if is_own_architecture(spec) and weights:
        rule = own_rule(options, dataset.samples)
        return Pretrained(with_weights(partial(build_network, spec, rule), classes, weights), rule)
    if colon and library == "timm":
        return load_timm(name, weights, options.input_size)
    if colon and library == "torchvision":
        return load_torchvision(name, weights)
    if colon and library == "hf":
        return load_huggingface(name, weights)
    if colon:
        network = build_from_factory(spec, weights, classes)
        return describe_network(network, options, dataset.samples)
    is_checkpoint = Path(spec).suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
    hint = f" Perhaps {'hf' if '/' in spec else 'timm'}:{spec}."
    if is_checkpoint:
        hint = " A checkpoint goes in --weights, beside its architecture."
    raise BackboneError(
        f"--backbone {spec} is none of lenet5, wrn-D-K, timm:NAME, torchvision:NAME, hf:NAME, "
        f"package.module:factory and FILE.onnx.{hint}"
    )


def _rule_for(
    height: int | None,
    width: int | None,
    channels: int | None,
    options: FitOptions,
    samples: Sequence[Sample],
) -> DecodeRule:
    """For a model with no configuration: what it leaves open comes from --size or the data."""
    if height is None or width is None:
        height, width = options.input_size or data_size(samples)
    elif options.input_size not in (None, (height, width)):
        raise BackboneError(f"The model's input is fixed at {height}x{width}: leave --size out.")
    if channels not in (None, 1, 3):
        raise BackboneError(f"The model takes {channels} channels. Demur serves grey and RGB.")
    grey = (channels or data_channels(samples)) == 1
    return DecodeRule(width=width, height=height, channels=1 if grey else 3)
