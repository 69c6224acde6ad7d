"""Each library's own pipeline against the graph that Demur exports, on the same photographs.

The weights are random, and nothing is downloaded.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageChops
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform
from torchvision import models

from demur.data.cache import Cache
from demur.data.samples import Dataset, Sample
from demur.errors import DemurError
from demur.images.decoding import pixels_of
from demur.inference.engine import Engine
from demur.tensors import Pixels
from demur.training.backbones.backbone import export_network, logit_distance
from demur.training.backbones.normalisation import candidates_for
from demur.training.backbones.pretrained import load_pretrained
from demur.training.backbones.processors import check_frames
from demur.training.graph.surgery import expose
from demur.training.options import FitOptions

Pipeline = tuple[FitOptions, Callable[[Image.Image], Any], Any]  # Its processor and its network.

ARCHITECTURES = [
    "timm:resnet18.a1_in1k", "timm:efficientnet_lite0.ra_in1k", "timm:mobilevit_xxs.cvnets_in1k",
    "timm:vit_tiny_patch16_384.augreg_in21k_ft_in1k", "torchvision:mobilenet_v3_small",
    "torchvision:googlenet", "torchvision:inception_v3", "hf:MobileViT", "hf:DeiT",
    "hf:EfficientNet", "hf:Levit", "hf:PoolFormer", "hf:ConvNext",
]  # fmt: skip
_SMALL: dict[str, dict[str, Any]] = {
    "DeiT": {"num_hidden_layers": 2},
    "EfficientNet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "ConvNext": {"depths": [1] * 4},
}
_PROCESSORS = {"MobileViT": {"size": {"shortest_edge": 288}}}  # As Apple publishes it.


def pipeline(spec: str, folder: Path, photos: list[Image.Image]) -> Pipeline:
    library, _, name = spec.partition(":")
    processor: Any
    if library == "timm":
        network: Any = timm.create_model(name)
        processor = create_transform(**resolve_model_data_config(network))
    elif library == "torchvision":
        old = {"transform_input": True, "init_weights": False}
        network = models.get_model(name, **old if name in ("googlenet", "inception_v3") else {})
        processor = models.get_model_weights(name).DEFAULT.transforms()
    else:
        config = getattr(transformers, f"{name}Config")(num_labels=100, **_SMALL.get(name, {}))
        network = getattr(transformers, f"{name}ForImageClassification")(config)
        theirs = getattr(transformers, f"{name}ImageProcessor")(**_PROCESSORS.get(name, {}))
        theirs.save_pretrained(folder)
        processor = lambda image: theirs(image)["pixel_values"][0]  # noqa: E731
    for layer in network.modules():  # Without statistics, the logits would ignore the image.
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1
            layer.reset_parameters()
    network.train()(torch.stack([processor(photo) for photo in photos]))
    if library == "hf":
        network.save_pretrained(folder)
        return FitOptions(backbone=f"hf:{folder}"), processor, network.eval()
    torch.save(network.state_dict(), folder / "weights.pt")
    return FitOptions(backbone=spec, weights=folder / "weights.pt"), processor, network.eval()


def compare(spec: str, paths: list[Path], folder: Path) -> str:
    photos = [Image.open(path).convert("RGB") for path in paths]
    options, processor, network = pipeline(spec, folder, photos)

    def theirs(images: list[Image.Image]) -> Any:
        output = network(torch.stack([processor(image) for image in images]))
        return getattr(output, "logits", output)

    samples = [Sample(path, "", bytes(path), frozenset()) for path in paths]
    model = load_pretrained(options, Dataset("", samples))
    [preprocessing] = candidates_for(model, samples)
    assert isinstance(model.model, torch.nn.Module)
    assert model.processor
    check_frames(model.processor, preprocessing, model.model, samples)
    classifier = export_network(model.model, preprocessing, samples, Cache(folder))
    graph = expose(classifier.graph, preprocessing, quiet=True).SerializeToString()
    pixels = np.stack([pixels_of(path, preprocessing.rule) for path in paths])
    frames, engine = frames_of(processor, photos), Engine(graph, "cpu", 8)
    same, ours = (torch.from_numpy(engine.run(each)["logits"]) for each in (frames, pixels))
    moved = theirs([ImageChops.offset(photo, 1) for photo in photos])
    distances = (f"{logit_distance(each, theirs(photos)):.2%}" for each in (same, ours, moved))
    return " | ".join([f"{np.abs(pixels - frames.astype(int)).mean():.1f}", *distances])


def frames_of(processor: Callable[[Image.Image], Any], photos: list[Image.Image]) -> Pixels:
    """The processor's resized and cropped pixels, with its scaling and channel order undone."""
    black, white, red = (processor(Image.new("RGB", (9, 9), c)) for c in ("black", "white", "red"))
    *frames, red = ((each - black) / (white - black) for each in (*map(processor, photos), red))
    pixels = (255 * np.stack(frames)).round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(pixels if red[0].mean() > 0.5 else pixels[..., ::-1])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="+", type=Path, help="about eight files")
    paths = parser.parse_args().photographs
    print("Levels between the frames | Logits: on their frames | On ours | Theirs, a pixel aside")
    for spec in ARCHITECTURES:
        torch.manual_seed(0)
        with TemporaryDirectory() as folder:
            try:
                print(f"{spec}: {compare(spec, paths, Path(folder))}", flush=True)
            except DemurError as error:
                print(f"{spec}: refused: {error}", flush=True)


if __name__ == "__main__":
    main()
