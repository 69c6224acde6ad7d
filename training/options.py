"""Every setting of a fit."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, FiniteFloat, PositiveInt, model_validator

from service.core.devices import Precision
from service.core.images import Interpolation, Side
from service.core.rates import Rates
from training.data.sources import DataOptions
from training.evaluation.options import CorruptionOptions


class FitOptions(CorruptionOptions, Rates, DataOptions):
    """Fit the multi-output module to a classifier, and write a bundle that `demur serve` takes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    backbone: str = Field(
        "lenet5",
        description="lenet5 or wrn-D-K, trained from scratch; timm:NAME, torchvision:NAME, "
        "hf:NAME, package.module:factory or FILE.onnx",
    )
    weights: Path | None = Field(None, description="a checkpoint for that architecture")
    classes: list[str] | None = Field(
        None, description="the model's classes in its own order, or a file with one on each line"
    )
    new_last_layer: bool = Field(
        False, description="fit one even if the model's classes look like the data's"
    )
    features: str | None = Field(None, description="the ONNX tensor to take as the features")
    out: Path | None = Field(
        None, description="the bundle's folder (default: models/DATA-BACKBONE)"
    )
    heads: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = Field(
        "auto", description="heads of the module; auto takes the best of 3, 5 and 10 on validation"
    )
    recipe: Literal["default", "thesis"] = Field(
        "default", description="thesis gives the method exactly as published"
    )
    precision: Precision = Field(
        "fp32", description="of the backbone: fp16 is for a GPU, and int8 for a CPU"
    )
    size: Annotated[list[Side], Field(min_length=1, max_length=2)] | None = Field(
        None, description="the input's side, or its height and width (default: the model's own)"
    )
    crop: Annotated[float, Field(gt=0, le=1)] | None = Field(
        None,
        description="keep this share of the side of a centred window (default: the model's own)",
    )
    whole_frame: bool = Field(False, description="stretch the whole image, with no crop")
    interpolation: Interpolation | None = Field(None, description="(default: the model's own)")
    mean: list[FiniteFloat] | None = Field(
        None, description="subtracted from pixels scaled to 0…1: one value, or one a channel"
    )
    std: list[Annotated[FiniteFloat, Field(gt=0)]] | None = Field(
        None, description="divides them after that"
    )
    epochs: PositiveInt | None = Field(
        None, description="for a backbone trained from scratch (default: lenet5 12, wrn 200)"
    )
    no_flip: bool = Field(False, description="never mirror images in training, as for text")

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.crop and self.whole_frame:
            raise ValueError("--crop and --whole-frame exclude each other")
        if max(map(abs, self.mean or [0])) > 1:
            raise ValueError("--mean and --std apply to pixels in 0…1: divide yours by 255")
        if self.classes and self.new_last_layer:
            raise ValueError("a new last layer takes the data's classes: leave --classes out")
        return self

    @property
    def input_size(self) -> tuple[int, int] | None:
        """Height and width."""
        return (self.size[0], self.size[-1]) if self.size else None
