"""The settings of `demur fit` and `demur evaluate`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from demur.data.options import BundleDataOptions, DataOptions, UnseenOptions
from demur.errors import SettingError
from demur.images.bit_depth import BitDepth
from demur.images.decoding import Interpolation, Rectangle, Side
from demur.options import Repeated, flag
from demur.promises.rates import Rates
from demur.tensors import Precision

ChannelOrder = Literal["rgb", "bgr"]

DINOV2_SMALL = "timm:vit_small_patch14_dinov2.lvd142m"

_FOR_CLASSIFIERS = (
    "classes", "new_last_layer", "features", "scores", "crop", "whole_frame", "epochs", "no_flip",
    "recipe", "corrupted_images", "max_latency",
)  # fmt: skip


class CorruptionOptions(BaseModel):
    corrupted_images: NonNegativeInt | None = Field(
        None,
        description="images that the report scores for each kind and severity of corruption; 0 "
        "turns that off (default: up to 200, and fewer for a large input or a small fit)",
    )


class HeadOptions(BaseModel):
    heads: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = Field(
        "auto", description="heads of the module; auto takes the best of 3, 5 and 10 on validation"
    )
    recipe: Literal["default", "thesis"] = Field(
        "default", description="thesis gives the method exactly as published"
    )
    no_corrupted_copies: bool = Field(
        False,
        description="never learn from blurred, noisy or stained copies (default: a trial decides)",
    )


class FitOptions(CorruptionOptions, Rates, HeadOptions, UnseenOptions, DataOptions):
    """Fit the multi-output module to a classifier, and write a bundle that `demur serve` takes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str = Field(
        "auto",
        description="auto is DINOv2-base, or lenet5 for thumbnails by the thousand; lenet5 or "
        "wrn-D-K, trained from scratch; timm:NAME, torchvision:NAME, hf:NAME, "
        "package.module:factory or FILE.onnx; an inspection takes auto or timm:NAME",
    )
    max_latency: Annotated[FiniteFloat, Field(gt=0)] | None = Field(
        None,
        description="milliseconds for one image on this machine: auto takes the best backbone, "
        "size and precision that fit",
    )
    good: str | None = Field(
        None,
        min_length=1,
        description="fit an inspection, in which this class is the good parts and every other a "
        "defect (default: the class of data that has only one)",
    )
    region: Rectangle | None = Field(
        None, description="X,Y,WIDTH,HEIGHT: inspect only this part of the frame, in its pixels"
    )
    weights: Path | None = Field(
        None, description="a checkpoint for the architecture that --backbone names"
    )
    classes: list[str] | None = Field(
        None, description="the model's classes in its own order, or a file that lists them"
    )
    new_last_layer: bool = Field(
        False, description="fit one even if the model's classes look like the data's"
    )
    features: str | None = Field(None, description="the ONNX tensor to take as the features")
    scores: str | None = Field(
        None, description="the model's output, or ONNX tensor, that holds the class scores"
    )
    out: Path | None = Field(
        None, description="the bundle's folder (default: models/DATA-BACKBONE)"
    )
    dry_run: bool = Field(
        False,
        description="fit nothing: print what was understood, and draw what the model will get",
    )
    thumbnails: bool = Field(
        False,
        description="keep a small picture and the name of each training image in the bundle, for "
        "explanations; of an inspection, a few defects in its report",
    )
    precision: Literal["auto", Precision] = Field(
        "fp32",
        description="of the backbone: fp16 is for a GPU, and int8 for a CPU; auto takes int8 if it "
        "is faster and its answers hold",
    )
    size: Annotated[list[Side], Field(min_length=1, max_length=2)] | None = Field(
        None,
        description="the input's side, or its height and width (default: the model's own); in an "
        "inspection, frames keep their shape and get as many pixels as a square of this side "
        "(default: 280)",
    )
    crop: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None,
        description="keep this share of the side of a centred window (default: the model's own)",
    )
    whole_frame: bool = Field(False, description="stretch the whole image, with no crop")
    interpolation: Interpolation | None = Field(
        None, description="how images are resized (default: the model's own)"
    )
    mean: list[FiniteFloat] | None = Field(
        None, description="subtracted from pixels scaled to 0…1: one value, or one a channel"
    )
    std: list[Annotated[FiniteFloat, Field(gt=0)]] | None = Field(
        None,
        description="divides the pixels after --mean is subtracted: one value, or one a channel",
    )
    channel_order: ChannelOrder | None = Field(
        None, description="that the model takes; --mean and --std follow it (default: its own)"
    )
    bit_depth: BitDepth | None = Field(
        None, description="the low bits that 16-bit images use, such as 12 (default: 16)"
    )
    epochs: PositiveInt | None = Field(
        None, description="for a backbone trained from scratch (default: lenet5 12, wrn 200)"
    )
    no_flip: bool = Field(False, description="never mirror images in training, as for text")

    @field_validator("region", mode="before")
    @classmethod
    def _read_region(cls, value: object) -> object:
        numbers = re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value
        if isinstance(numbers, list | tuple) and len(numbers) != 4:
            raise ValueError("write X,Y,WIDTH,HEIGHT, as in 100,0,800,600")
        return numbers

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.crop and self.whole_frame:
            raise ValueError("--crop and --whole-frame exclude each other")
        if max(map(abs, self.mean or [0])) > 1:
            raise ValueError("--mean and --std apply to pixels in 0…1: divide yours by 255")
        if self.max_latency and (self.backbone != "auto" or self.size or self.has_own_network):
            raise ValueError(
                "--max-latency chooses a pretrained backbone and its size: leave out --backbone, "
                "--size, --weights, --epochs and --recipe thesis"
            )
        if self.classes and self.new_last_layer:
            raise ValueError("a new last layer takes the data's classes: leave --classes out")
        return self

    def stated_bit_depth(self) -> int | None:
        return self.bit_depth

    def stated_good(self) -> str | None:
        return self.good

    def for_task(self, inspects: bool) -> Self:
        """With an inspection's own default backbone. The flags of the other task are refused."""
        fields = type(self).model_fields
        others = _FOR_CLASSIFIERS if inspects else ("region",)
        if given := [flag(name) for name in others if getattr(self, name) != fields[name].default]:
            task = (
                "a classifier, and this is an inspection"
                if inspects
                else "an inspection: see --good"
            )
            raise SettingError(f"{given[0]} is for {task}.")
        is_default = inspects and self.backbone == "auto"
        return self.model_copy(update={"backbone": DINOV2_SMALL}) if is_default else self

    @property
    def has_own_network(self) -> bool:
        """Whether a flag asks for a network with the data's classes, and no pretrained encoder."""
        return bool(self.weights or self.epochs or self.recipe == "thesis")

    @property
    def input_size(self) -> tuple[int, int] | None:
        """Height and width."""
        return (self.size[0], self.size[-1]) if self.size else None


class EvaluateOptions(CorruptionOptions, Rates, BundleDataOptions):
    """Measure a bundle as it is served, beside its backbone, and write JSON and an HTML report."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = Field(
        description="labelled images, as for a fit; any that the bundle has seen are left out"
    )
    ood: Annotated[list[str] | None, Repeated] = Field(
        None, description="foreign images, with or without labels; give it once for each set"
    )
    cifar_c: Path | None = Field(
        None, description="the published CIFAR-C files' folder, in place of generated corruptions"
    )
    examples: int = Field(
        0, ge=0, le=500, description="show so many most doubted and most confidently wrong images"
    )
    json_file: Path | None = Field(
        None, alias="json", description="(default: reports/MODEL-DATA/report.json)"
    )
    html: Path | None = Field(None, description="(default: report.html beside the JSON)")
    seed: int = Field(0, ge=0, lt=2**32, description="the same seed gives the same report")

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.cifar_c and self.corrupted_images == 0:
            raise ValueError("--cifar-c and --corrupted-images 0 exclude each other")
        return self
