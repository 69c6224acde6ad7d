"""Image classifiers and encoders from transformers, on the Hub or in a folder."""

from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from service.core.images import DecodeRule
from training.backbones.checkpoints import with_weights
from training.backbones.libraries import cannot_fetch, interpolation_named
from training.backbones.pretrained import Pretrained
from training.errors import BackboneError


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
