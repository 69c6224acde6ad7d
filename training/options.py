"""Every setting of `demur fit`, `demur evaluate` and `demur calibrate`."""

import errno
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

from demur.bundle.folder import BundlePath, read_manifest
from demur.errors import DataError
from demur.images.bit_depth import BitDepth
from demur.images.decoding import Interpolation, Side
from demur.inference.devices import DeviceChoice, Precision
from demur.options import Positional, Repeated, flag
from demur.promises.rates import Rates

# By their names in torchvision.
PUBLIC_DATASETS = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
}

ChannelOrder = Literal["rgb", "bgr"]

_TABLE_FLAGS = ("image_root", "path_column", "label_column", "split_column", "group_column")
_PATH_FLAGS = (
    "data", "image_root", "cache", "backbone", "weights", "out", "model", "cifar_c", "json_file",
    "html",
)  # fmt: skip


class DataOptions(BaseModel):
    data: str = Field(
        "mnist",
        description="class folders, a CSV or JSON table of paths and labels, a .npz, or "
        + ", ".join(PUBLIC_DATASETS),
    )
    exclude: Annotated[list[str] | None, Repeated] = Field(
        None, description="leave out the files or folders that match this glob; it may be repeated"
    )
    image_root: Path | None = Field(
        None, description="the folder that holds a table's images (default: its own)"
    )
    encoding: str | None = Field(
        None, description="of a table or a file of classes (default: UTF-8, else Windows-1252)"
    )
    path_column: str | None = Field(None, description="the table's column of image files")
    label_column: str | None = Field(None, description="the table's column of labels")
    split_column: str | None = Field(
        None, description="the table's column of train, val and test, or one such as is_valid"
    )
    group_column: str | None = Field(
        None,
        description="the table's column that is equal for shots of one object (default: group)",
    )
    group_pattern: re.Pattern[str] | None = Field(
        None,
        description="a regular expression whose match in a file's name, or its first bracket, "
        "is equal for shots of one object",
    )
    device: DeviceChoice = Field(
        "auto", description="auto takes CUDA when it works; cuda stops without it"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="the same seed gives the same bundle")
    cache: Path | None = Field(
        None, description="for features, checkpoints and downloads (default: ~/.cache/demur)"
    )

    @field_validator(*_PATH_FLAGS, mode="before", check_fields=False)
    @classmethod
    def _can_be_followed(cls, value: object) -> object:
        """pathlib meets these with exceptions of several kinds, wherever the path is first used."""
        try:
            if isinstance(value, str | Path):
                Path(value).expanduser().stat()
        except RuntimeError:
            raise ValueError("there is no such home folder") from None
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise ValueError("it is a loop of links") from None
            if error.errno in (errno.ENAMETOOLONG, errno.EACCES):
                raise ValueError(error.strerror) from None
        return value

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("give one of Python's names, such as cp1251 or shift_jis") from None
        return encoding

    def stated_bit_depth(self) -> int | None:
        return None

    def refuse_table_flags(self) -> None:
        """For data that is no table."""
        if given := [name for name in _TABLE_FLAGS if getattr(self, name)]:
            raise DataError(f"{flag(given[0])} needs a CSV or another table as the data.")

    def refuse_file_flags(self) -> None:
        """For data that has no files."""
        if given := [name for name in ("group_pattern", "exclude") if getattr(self, name)]:
            raise DataError(f"{flag(given[0])} needs file names, and {self.data} has none.")


class BundleDataOptions(DataOptions):
    """Data that is read as a bundle would read it."""

    model: Annotated[BundlePath, Positional] = Field(description="the bundle's folder")

    def stated_bit_depth(self) -> int:
        return read_manifest(self.model).decode.bit_depth


class CorruptionOptions(BaseModel):
    corrupted_images: NonNegativeInt | None = Field(
        None,
        description="images that the report scores for each kind and severity of corruption; 0 "
        "turns that off (default: up to 200, and fewer for a large input or a small fit)",
    )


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
    heads: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = Field(
        "auto", description="heads of the module; auto takes the best of 3, 5 and 10 on validation"
    )
    recipe: Literal["default", "thesis"] = Field(
        "default", description="thesis gives the method exactly as published"
    )
    no_corrupted_copies: bool = Field(
        False,
        description="never learn from blurred, noisy or stained copies, as when such damage is "
        "itself a class",
    )
    thumbnails: bool = Field(
        False,
        description="keep a small picture and the name of each training image in the bundle, for "
        "explanations",
    )
    precision: Literal["auto", Precision] = Field(
        "fp32",
        description="of the backbone: fp16 is for a GPU, and int8 for a CPU; auto takes int8 if it "
        "is faster and its answers hold",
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

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.crop and self.whole_frame:
            raise ValueError("--crop and --whole-frame exclude each other")
        if max(map(abs, self.mean or [0])) > 1:
            raise ValueError("--mean and --std apply to pixels in 0…1: divide yours by 255")
        if self.classes and self.new_last_layer:
            raise ValueError("a new last layer takes the data's classes: leave --classes out")
        return self

    def stated_bit_depth(self) -> int | None:
        return self.bit_depth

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


class CalibrateOptions(Rates, BundleDataOptions):
    """Write a new bundle from an old one and a random sample of your traffic, with no refit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[BundlePath, Positional] = Field(description="the old bundle's folder")
    data: str = Field(
        description="class folders, a table or a .npz; or a folder of unlabelled images"
    )
    out: Path = Field(description="the new bundle's folder")
