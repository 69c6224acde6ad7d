"""`manifest.json`: what a bundle holds and how it was made."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from service.core.devices import Precision
from service.core.images import DecodeRule
from service.core.rates import Rates

FORMAT_VERSION = 1

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    name: str = Field(min_length=1)
    classes: list[str] = Field(min_length=2)
    members: list[str] = Field(min_length=1, description="Whose softmaxes are averaged.")
    ood_components: list[str]
    decode: DecodeRule
    max_batch: int = Field(ge=1, le=4096, description="The largest batch the graph was checked at.")
    precision: Precision = Field("fp32", description="The backbone's. The rest is always fp32.")
    backbone_temperature: float = Field(
        gt=0, description="Plain temperature scaling of the backbone: the baseline in reports."
    )
    fitted_corruptions: list[str] = Field(
        [], description="The kinds of corruption that the fit saw, which reports set apart."
    )
    rates: Rates = Rates()
    caveats: list[str] = Field([], description="What weakens the promises, in sentences.")
    provenance: dict[str, JsonValue] = Field({}, description="For people; no code reads it.")
    checksums: dict[FileName, str] = Field({}, description="The SHA-256 of each other file.")
