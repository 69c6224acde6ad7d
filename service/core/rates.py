"""The limits that a user can ask for."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, field_validator, model_validator
from pydantic_settings import NoDecode

from service.core.errors import PromiseError

DEFAULT_OOD_RATE = 0.05
DEFAULT_COVERAGE = 0.95

Share = Annotated[float, Field(ge=1e-9, le=1 - 1e-9)]


class Rates(BaseModel):
    """A rate left at None was not asked for: it takes its default and may go uncertified."""

    ood_rate: Share | None = Field(
        None,
        description="largest share of familiar images that may be flagged as foreign "
        f"(default: the bundle's, else {DEFAULT_OOD_RATE})",
    )
    max_error: Share | None = Field(
        None,
        description="largest share of the answers given without deferral that may be wrong "
        "(default: the bundle's, else half the validation error)",
    )
    max_defer: Share | None = Field(
        None, description="largest share of images that may be deferred, in place of --max-error"
    )
    max_miss: Annotated[dict[str, Share] | None, NoDecode] = Field(
        None,
        description="CLASS=RATE: largest share of that class that may be accepted under another "
        "label; give it once for each class",
    )
    coverage: Share | None = Field(
        None,
        description="share of prediction sets that must hold the true class "
        f"(default: the bundle's, else {DEFAULT_COVERAGE})",
    )
    class_coverage: Share | None = Field(
        None, description="the same within every class, however rare"
    )

    @field_validator("max_miss", mode="before")
    @classmethod
    def _read_pairs(cls, value: Any) -> Any:
        """Flags give a list of CLASS=RATE. A variable gives one text, with commas between them."""
        if isinstance(value, str):
            value = [value]
        if not isinstance(value, list):
            return value
        pairs = [pair for text in value for pair in re.findall(r".+?(?:=[^=,]*(?:,|$)|$)", text)]
        if not all("=" in pair for pair in pairs):
            raise ValueError("write CLASS=RATE, as in defect=0.02")
        cut = (pair.removesuffix(",").rpartition("=") for pair in pairs)
        return {unicodedata.normalize("NFC", name.strip()): rate for name, _, rate in cut}

    @model_validator(mode="after")
    def _one_rule_for_confidence(self) -> Self:
        if self.max_error and self.max_defer:
            raise ValueError("--max-error and --max-defer set the same threshold: give one of them")
        return self

    def over(self, fallback: "Rates") -> "Rates":
        """These rates, with the gaps filled from `fallback`."""
        given = self.model_dump(include=set(Rates.model_fields), exclude_none=True)
        if self.max_error or self.max_defer:
            given |= {"max_error": self.max_error, "max_defer": self.max_defer}
        if self.max_miss:
            given["max_miss"] = (fallback.max_miss or {}) | self.max_miss
        return fallback.model_copy(update=given)

    def check_classes(self, classes: Sequence[str]) -> None:
        if unknown := [name for name in self.max_miss or {} if name not in classes]:
            raise PromiseError(
                f"--max-miss: the model has no class {unknown[0]!r}. It has {list(classes[:20])}."
            )
