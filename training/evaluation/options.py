"""Every setting of an evaluation."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from service.core.flags import Positional, Repeated
from service.core.rates import Rates
from service.core.shipped import BundlePath
from training.data.sources import DataOptions


class CorruptionOptions(BaseModel):
    corrupted_images: NonNegativeInt | None = Field(
        None,
        description="images that the report scores for each kind and severity of corruption; 0 "
        "turns that off (default: up to 200, and fewer for a large input or a small fit)",
    )


class EvaluateOptions(CorruptionOptions, Rates, DataOptions):
    """Measure a bundle as it is served, beside its backbone, and write JSON and an HTML report."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[BundlePath, Positional] = Field(description="the bundle's folder")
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
