"""Makes a backbone of a model that comes trained."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import nn

from service.core.images import DecodeRule
from training.backbones.audition import Audition, audition_images
from training.backbones.backbone import Backbone, Classifier, export_network
from training.backbones.classes import knows_all, match_classes
from training.backbones.features import Extractor
from training.backbones.onnx_files import modernise
from training.backbones.preprocessing import IMAGENET, Preprocessing, data_statistics
from training.backbones.pretrained import Pretrained
from training.backbones.specs import load_pretrained
from training.cache import Cache
from training.data.samples import Dataset, Sample
from training.data.splits import Exposure
from training.errors import BackboneError
from training.export.graphs import output_width
from training.export.surgery import expose
from training.options import FitOptions
from training.progress import say, warn


def adopt_backbone(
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
        graph = first if same else expose(classifier.graph, preprocessing, features, quiet=True)
        weights, max_batch = classifier.weights, classifier.max_batch
        stranger = relabel and _is_stranger_to(classes, pretrained, options)
        exposure: Exposure = "unseen" if stranger else "probably_seen"
        return Backbone(graph, preprocessing, classes, weights, exposure, max_batch, relabel)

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
        "last layer on its frozen features, with rare classes weighted up."
    )
    if len(candidates) > 1:
        warn(f"the model states no normalisation; assuming {candidates[0]}. See --mean and --std.")
    whole_frame = pretrained.rule.model_copy(update={"crop": options.crop})
    preprocessing = Preprocessing(whole_frame, candidates[0].mean, candidates[0].std)
    return build(preprocessing, dataset.classes, relabel=True)


def _is_stranger_to(data: list[str], pretrained: Pretrained, options: FitOptions) -> bool:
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
    images = audition_images(samples)

    def merit(preprocessing: Preprocessing) -> tuple[float, float]:
        return Audition.of(Extractor(build(preprocessing), cache)(images[:500])).merit

    preprocessing = max(candidates, key=merit) if len(candidates) > 1 else candidates[0]
    backbone = build(preprocessing)
    audition = Audition.of(Extractor(backbone, cache)(images if order_is_assumed else images[:500]))
    audition.insist(backbone.classes, str(preprocessing), order_is_assumed)
    if len(candidates) > 1:
        warn(
            f"the model states no normalisation. Of {len(candidates)} usual ones, it does best on "
            f"{preprocessing}. If you know the right one, give --mean and --std."
        )
    say(f"The backbone's classes match: it is {audition.accuracy:.0%} right on a trial.")
    return backbone
