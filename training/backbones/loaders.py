"""Loads a torch model from timm, torchvision, transformers or a factory, and its checkpoint."""

import difflib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from demur.service.core.errors import BackboneError
from demur.service.core.images import DecodeRule, Interpolation
from demur.training.backbones.backbone import Pretrained
from demur.training.progress import warn

_CLASS_COUNTS = ("num_classes", "n_classes", "classes")

State = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")


def load_timm(name: str, weights: Path | None, size: tuple[int, int] | None) -> Pretrained:
    import timm
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())

    def build(classes: int | None) -> nn.Module:
        known = None if ":" in name else timm.get_pretrained_cfg(name)
        sized: dict[str, Any] = (
            {"img_size": size} if size and known and known.fixed_input_size else {}
        )
        return timm.create_model(name, pretrained=weights is None, num_classes=classes, **sized)

    try:
        network: Any = with_weights(build, 1000, weights) if weights else build(None)
    except (OSError, RuntimeError, ValueError) as error:
        raise cannot_fetch(f"timm:{name}", error) from error
    config = network.pretrained_cfg
    channels, height, width = config["input_size"]
    rule = DecodeRule(
        width=width,
        height=height,
        channels=channels,
        crop=None if config.get("crop_mode") == "squash" else min(1, config.get("crop_pct", 1)),
        interpolation=interpolation_named(config["interpolation"]),
    )
    namings = [list(config["label_names"])] if config.get("label_names") else []
    if not namings and (subset := infer_imagenet_subset(network)):
        info = ImageNetInfo(subset)
        descriptions = list(info.label_descriptions())
        namings = [descriptions, list(info.label_names())]
    return Pretrained(
        network, rule, config["mean"], config["std"], namings, not network.num_classes
    )


def load_torchvision(name: str, weights: Path | None) -> Pretrained:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise _unknown("torchvision", name, known)
    published = models.get_model_weights(name).DEFAULT

    def build(classes: int) -> nn.Module:
        network: nn.Module = models.get_model(name, num_classes=classes)
        return network

    try:
        network = (
            with_weights(build, 1000, weights)
            if weights
            else models.get_model(name, weights=published)
        )
    except (OSError, RuntimeError) as error:
        raise cannot_fetch(f"torchvision:{name}", error) from error
    transform = published.transforms()
    side = transform.crop_size[0]
    rule = DecodeRule(
        width=side,
        height=side,
        channels=3,
        crop=min(1, side / transform.resize_size[0]),
        interpolation=interpolation_named(transform.interpolation.value),
    )
    return Pretrained(network, rule, transform.mean, transform.std, [published.meta["categories"]])


def interpolation_named(name: str) -> Interpolation:
    known: dict[str, Interpolation] = {"bicubic": "bicubic", "lanczos": "lanczos"}
    return known.get(name.lower(), "bilinear")


def cannot_fetch(spec: str, error: Exception) -> BackboneError:
    cause = " ".join(str(error).split())[:300]
    return BackboneError(
        f"Cannot load {spec}. Check the name and the network, or give local weights. ({cause})"
    )


def _unknown(library: str, name: str, known: list[str]) -> BackboneError:
    likely = difflib.get_close_matches(name.partition(".")[0], known)
    hint = f" Perhaps {', '.join(likely)}." if likely else ""
    return BackboneError(f"{library} has no model {name!r}.{hint}")


class _Pooled(nn.Module):
    """An encoder's pooled output; its first token when it has no pooler, or an untrained one."""

    def __init__(self, encoder: nn.Module, pooler_is_trained: bool) -> None:
        super().__init__()
        self.encoder = getattr(encoder, "vision_model", encoder)
        self.pooler_is_trained = pooler_is_trained

    def forward(self, images: Tensor) -> Any:
        output = self.encoder(pixel_values=images)
        if self.pooler_is_trained and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean(dim=(2, 3))


def load_huggingface(name: str, weights: Path | None) -> Pretrained:
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        classifies = any("ForImageClassification" in kind for kind in config.architectures or [])
        loader = library.AutoModelForImageClassification if classifies else library.AutoModel
        network, untrained = _network(loader, name, config, weights)
    except (OSError, ValueError, RuntimeError) as error:
        raise cannot_fetch(f"hf:{name}", error) from error
    if lacking := [key for key in untrained if "pooler" not in key]:
        raise BackboneError(f"hf:{name} has no weights for {lacking[:3]}.")

    rule = _rule(processor, getattr(config, "num_channels", 3))
    mean, std = _normalisation(processor)
    if not classifies:
        return Pretrained(_Pooled(network, not untrained), rule, mean, std, is_encoder=True)
    names = [config.id2label[index] for index in range(config.num_labels)]
    return Pretrained(network, rule, mean, std, [] if names[0] == "LABEL_0" else [names])


def _network(
    loader: Any, name: str, config: Any, weights: Path | None
) -> tuple[nn.Module, list[str]]:
    """The network, and the names of the tensors that its checkpoint lacked."""
    if weights is None:
        network, report = loader.from_pretrained(
            name, dtype="float32", trust_remote_code=False, output_loading_info=True
        )
        return network, sorted(report["missing_keys"])

    def build(classes: int) -> nn.Module:
        config.num_labels = classes
        built: nn.Module = loader.from_config(config, dtype="float32")
        return built

    return with_weights(build, config.num_labels, weights), []


def _rule(processor: Any, channels: Any) -> DecodeRule:
    size = {key: value for key, value in dict(processor.size).items() if value}
    side = size.get("shortest_edge")
    height, width = (side, side) if side else (size["height"], size["width"])
    crop = 1.0 if side else None
    if getattr(processor, "do_center_crop", False):
        window = dict(processor.crop_size)
        crop = min(1, window["height"] / height)
        height, width = window["height"], window["width"]
    elif side and (share := getattr(processor, "crop_pct", None)):  # ConvNeXt's and ResNet's way.
        crop = share if side < 384 else None
    interpolation = interpolation_named(Image.Resampling(int(processor.resample)).name)
    return DecodeRule(
        width=width, height=height, channels=channels, crop=crop, interpolation=interpolation
    )


def _normalisation(processor: Any) -> tuple[list[float], list[float]]:
    """As it applies to pixels in 0…1, whatever the processor scales them to."""
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)

    def scaled(values: Any) -> list[float]:
        return [value / scale for value in (values if hasattr(values, "__len__") else [values])]

    return scaled(mean), scaled(std)


def build_from_factory(spec: str, weights: Path | None, classes: int) -> nn.Module:
    """The factory takes no argument, apart perhaps from the number of classes."""
    factory = _import(spec)
    parameters = inspect.signature(factory).parameters
    count_name = next((name for name in _CLASS_COUNTS if name in parameters), None)

    def build(count: int) -> nn.Module:
        try:
            network = factory(**{count_name: count} if count_name else {})
        except Exception as error:  # The user's code.
            raise BackboneError(f"Calling {spec} failed: {error!r}") from error
        if not isinstance(network, nn.Module):
            raise BackboneError(f"{spec} returned a {type(network).__name__}, not a torch module.")
        return network

    if weights is not None:
        return with_weights(build, classes, weights)
    warn(f"no --weights were given, so {spec} has to load its own.")
    if count_name and parameters[count_name].default is not inspect.Parameter.empty:
        count_name = None
    return build(classes)


def input_channels(network: nn.Module) -> int | None:
    return next((m.in_channels for m in network.modules() if isinstance(m, nn.Conv2d)), None)


def _import(spec: str) -> Callable[..., Any]:
    module, _, attribute = spec.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        factory: Any = reduce(getattr, attribute.split("."), import_module(module))
    except Exception as error:  # The user's code.
        raise BackboneError(
            f"Cannot import {spec}: {error}. The module is looked for in {folder} and among the "
            "installed packages; path/to/file.py:factory works too."
        ) from error
    if isinstance(factory, nn.Module):
        return lambda: factory
    if not callable(factory):
        raise BackboneError(f"{spec} is not a function or a class.")
    return factory  # type: ignore[no-any-return]


def with_weights(build: Callable[[int], nn.Module], classes: int, path: Path) -> nn.Module:
    """`build(classes)`, or with as many classes as the checkpoint has, holding its weights."""
    network = build(classes)
    expected = network.state_dict()
    state = _without_prefix(_read(path), set(expected))
    resized = {
        len(state[name])
        for name, tensor in expected.items()
        if name in state and tensor.shape[:1] == (classes,) != state[name].shape[:1] != ()
    }
    if len(resized) == 1:
        network = build(resized.pop())
    _load(network, state, path)
    return network


def _read(path: Path) -> State:
    if not path.is_file():
        raise BackboneError(f"--weights: there is no file {path}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling raises almost anything.
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a pickled {culprit[1]}" if culprit else "it is not a file of tensors"
        raise BackboneError(
            f"Cannot load {path}: {cause}. Save the weights alone, with "
            "torch.save(model.state_dict(), FILE) or as .safetensors."
        ) from error
    while isinstance(content, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if wrapper is None:
            return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        content = content[wrapper]
    raise BackboneError(f"{path} holds a {type(content).__name__}, and not a state dict.")


def _without_prefix(state: State, names: set[str]) -> State:
    """Drops what DataParallel, torch.compile or Lightning put before every name."""
    prefixes = Counter(
        key[:start]
        for key in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in names
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _load(network: nn.Module, state: State, path: Path) -> None:
    try:
        missing, unexpected = network.load_state_dict(state, strict=False)
    except RuntimeError as error:
        problem = str(error).splitlines()[1].strip()
        raise BackboneError(f"{path} does not fit this architecture: {problem}") from error
    if missing or unexpected:
        raise BackboneError(
            f"{path} does not fit this architecture: it lacks {len(missing)} tensors "
            f"{missing[:3]} and has {len(unexpected)} others {unexpected[:3]}."
        )
