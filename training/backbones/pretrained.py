"""Makes a backbone of the trained model that `--backbone` names, and settles its preprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from demur.service.core.errors import BackboneError
from demur.service.core.images import DecodeRule
from demur.training.backbones.backbone import (
    IMAGENET,
    Backbone,
    Classifier,
    FeatureExtractor,
    Pretrained,
    data_channels,
    data_size,
    data_statistics,
    export_network,
    overridden,
)
from demur.training.backbones.classes import (
    BackboneCheck,
    images_for_check,
    knows_all,
    match_classes,
)
from demur.training.backbones.loaders import (
    build_from_factory,
    input_channels,
    load_huggingface,
    load_timm,
    load_torchvision,
    with_weights,
)
from demur.training.backbones.onnx_files import input_shape, modernise, read_onnx
from demur.training.backbones.scratch import build_network, is_own_architecture, own_rule
from demur.training.cache import Cache
from demur.training.data.samples import Dataset, Sample
from demur.training.data.splits import Exposure
from demur.training.graph.editing import output_width
from demur.training.graph.surgery import Preprocessing, expose
from demur.training.options import FitOptions
from demur.training.progress import say, warn


def load_backbone(
    options: FitOptions, dataset: Dataset, cache: Cache, network: Pretrained | None = None
) -> Backbone:
    pretrained = load_pretrained(options, dataset, network)
    samples = dataset.train or dataset.validation or dataset.test
    candidates = _preprocessings(pretrained, samples)
    classifier = _as_onnx(pretrained, candidates[0], samples, cache)
    features = options.features or (classifier.output if pretrained.is_encoder else None)
    first = expose(classifier.graph, candidates[0], features)

    def build(preprocessing: Preprocessing, classes: list[str], relabel: bool = False) -> Backbone:
        same = (preprocessing.mean, preprocessing.std) == (candidates[0].mean, candidates[0].std)
        stages = relabel and not options.features and options.recipe != "thesis"
        graph = first
        if stages or not same:
            graph = expose(classifier.graph, preprocessing, features, quiet=True, stages=stages)
        weights, max_batch = classifier.weights, classifier.max_batch
        unrelated = relabel and _is_unrelated_to(classes, pretrained, options)
        exposure: Exposure = "unseen" if unrelated else "probably_seen"
        backbone = Backbone(graph, preprocessing, classes, weights, exposure, max_batch, relabel)
        return replace(backbone, penultimate=output_width(first, "features") if stages else None)

    outputs = output_width(first, "logits")
    classes = None
    if pretrained.is_encoder and options.classes:
        raise BackboneError(
            f"{options.backbone} is an encoder with no classes: leave --classes out."
        )
    if not (pretrained.is_encoder or options.new_last_layer):
        classes = match_classes(dataset.classes, outputs, pretrained.namings, options.classes)
    if classes is not None:
        assumed = not options.classes and not any(knows_all(n, classes) for n in pretrained.namings)
        return _best_of(candidates, lambda each: build(each, classes), samples, assumed, cache)

    has = "is an encoder" if pretrained.is_encoder else f"has {outputs:,} outputs"
    say(
        f"The backbone {has}, and the data has {len(dataset.classes):,} classes. Fitting a new "
        "last layer on its frozen features."
    )
    if len(candidates) > 1:
        warn(f"the model states no normalisation; assuming {candidates[0]}. See --mean and --std.")
    whole_frame = pretrained.rule.model_copy(update={"crop": options.crop})
    preprocessing = Preprocessing(whole_frame, candidates[0].mean, candidates[0].std)
    return build(preprocessing, dataset.classes, relabel=True)


def _is_unrelated_to(data: list[str], pretrained: Pretrained, options: FitOptions) -> bool:
    """Only a published model about other classes can be trusted not to have seen the images."""
    library, _, name = options.backbone.partition(":")
    published = library in ("timm", "torchvision", "hf") and not Path(name).exists()
    return (
        published
        and not options.weights
        and not any(knows_all(n, data) for n in pretrained.namings)
    )


def _as_onnx(
    pretrained: Pretrained, preprocessing: Preprocessing, samples: Sequence[Sample], cache: Cache
) -> Classifier:
    if isinstance(pretrained.model, nn.Module):
        return export_network(pretrained.model, preprocessing, samples, cache)
    graph, max_batch = modernise(pretrained.model, pretrained.rule)
    return Classifier(graph, {"backbone.onnx": pretrained.model.SerializeToString()}, max_batch)


def _preprocessings(pretrained: Pretrained, samples: Sequence[Sample]) -> list[Preprocessing]:
    """The one that is known, or else the usual ones."""
    rule: DecodeRule = pretrained.rule
    if pretrained.mean or pretrained.std:
        return [Preprocessing(rule, pretrained.mean or [0], pretrained.std or [1])]
    usual = [([0.0], [1.0]), data_statistics(samples, rule), ([0.5], [0.5]), ([0.0], [1 / 255])]
    return [Preprocessing(rule, *pair) for pair in [IMAGENET] * (rule.channels == 3) + usual]


def _best_of(
    candidates: list[Preprocessing],
    build: Callable[[Preprocessing], Backbone],
    samples: Sequence[Sample],
    order_is_assumed: bool,
    cache: Cache,
) -> Backbone:
    images = images_for_check(samples)

    def merit(preprocessing: Preprocessing) -> tuple[float, float]:
        return BackboneCheck.of(FeatureExtractor(build(preprocessing), cache)(images[:500])).merit

    preprocessing = max(candidates, key=merit) if len(candidates) > 1 else candidates[0]
    backbone = build(preprocessing)
    check = BackboneCheck.of(
        FeatureExtractor(backbone, cache)(images if order_is_assumed else images[:500])
    )
    check.enforce(backbone.classes, str(preprocessing), order_is_assumed)
    if len(candidates) > 1:
        warn(
            f"the model states no normalisation. Of {len(candidates)} usual ones, it does best on "
            f"{preprocessing}. If you know the right one, give --mean and --std."
        )
    say(f"The backbone's classes match: it is {check.accuracy:.0%} right on a trial.")
    return backbone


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
