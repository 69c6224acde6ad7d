"""Every setting of a fit."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, FiniteFloat, PositiveInt

from service.core.images import Side
from service.core.rates import Rates


class FitOptions(Rates):
    """Fit the multi-output module to a classifier, and write a bundle that `demur serve` takes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str = Field("mnist", description="a .npz file, or a public data set by name")
    backbone: str = Field("lenet5", description="lenet5 or wrn-D-K")
    out: Path | None = Field(
        None, description="the bundle's folder (default: models/DATA-BACKBONE)"
    )
    heads: int = Field(5, ge=1, le=64, description="heads of the module")
    recipe: Literal["default", "thesis"] = Field(
        "default", description="thesis gives the method exactly as published"
    )
    size: Annotated[list[Side], Field(min_length=1, max_length=2)] | None = Field(
        None, description="the input's side, or its height and width (default: the model's own)"
    )
    mean: list[FiniteFloat] | None = Field(
        None, description="subtracted from pixels scaled to 0…1: one value, or one a channel"
    )
    std: list[Annotated[FiniteFloat, Field(gt=0)]] | None = Field(
        None, description="divides them after that"
    )
    epochs: PositiveInt | None = Field(
        None, description="for a backbone trained from scratch (default: lenet5 12, wrn 200)"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="the same seed gives the same bundle")
    cache: Path | None = Field(
        None, description="for features, checkpoints and downloads (default: ~/.cache/demur)"
    )

    @property
    def input_size(self) -> tuple[int, int] | None:
        """Height and width."""
        return (self.size[0], self.size[-1]) if self.size else None
