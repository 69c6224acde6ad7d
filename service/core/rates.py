"""The error rates that a user can ask for."""

from typing import Annotated

from pydantic import BaseModel, Field

DEFAULT_OOD_RATE = 0.05
DEFAULT_COVERAGE = 0.95

Share = Annotated[float, Field(gt=0, lt=1)]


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
    coverage: Share | None = Field(
        None,
        description="share of prediction sets that must hold the true class "
        f"(default: the bundle's, else {DEFAULT_COVERAGE})",
    )

    def over(self, fallback: "Rates") -> "Rates":
        """These rates, with the gaps filled from `fallback`."""
        given = self.model_dump(include=set(Rates.model_fields), exclude_none=True)
        return fallback.model_copy(update=given)
