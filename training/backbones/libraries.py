"""Models from timm and torchvision, by name."""

import difflib
from pathlib import Path
from typing import Any

from torch import nn

from service.core.images import DecodeRule, Interpolation
from training.backbones.checkpoints import with_weights
from training.backbones.pretrained import Pretrained
from training.errors import BackboneError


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
