"""The rates that a user asks for, the promises made of them, and the deferral rule."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_settings import NoDecode

from demur.service.core.calibration import Rows
from demur.service.core.errors import PromiseError
from demur.service.core.tensors import Floats, Mask

DEFAULT_OOD_RATE = 0.05
DEFAULT_COVERAGE = 0.95

Share = Annotated[float, Field(ge=1e-9, le=1 - 1e-9)]

DELTA = 0.05  # The chance that the calibration images were unlucky enough to break a promise.
SCOPE = (
    f"Each limit holds with {1 - DELTA:.0%} confidence, and coverage on average, for traffic like "
    "the calibration images and for no other."
)

Reason = Literal["ood", "low_confidence", "possible_miss"]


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


class Promise(BaseModel):
    model_config = ConfigDict(frozen=True)

    rate: float
    threshold: float
    certified: bool = Field(description="When false, the threshold promises nothing.")
    obstacle: str | None = Field(None, description="Why it is not certified.")
    images_needed: int | None = Field(
        None, description="About how many calibration images would certify it, if any number would."
    )


class Promises(BaseModel):
    model_config = ConfigDict(frozen=True)

    ood_rate: Promise = Field(description="`ood` is `ood_score` > threshold.")
    max_error: Promise = Field(description="`low_confidence` is `confidence` < threshold.")
    coverage: Promise = Field(
        description="`prediction_set` has the top class and each with probability ≥ threshold."
    )
    max_defer: Promise | None = Field(
        None, description="When asked for, it sets the threshold, and `max_error` reports on it."
    )
    max_miss: dict[str, Promise] = Field(
        {},
        description="By class. `possible_miss` is another label while this class's probability "
        "is ≥ threshold.",
    )
    class_coverage: dict[str, Promise] = Field(
        {}, description="By class. `prediction_set` also has it when its probability ≥ threshold."
    )

    def each(self) -> Iterator[tuple[str, str | None, Promise]]:
        """Every promise with its name, and its class if it is about one."""
        for name, value in self:
            if isinstance(value, Promise):
                yield name, None, value
            elif value:
                yield from ((name, label, promise) for label, promise in value.items())

    def shortfalls(self) -> list[str]:
        """A sentence for each promise that is not certified."""
        return [
            f"{name}{f' of {label!r}' if label else ''} {promise.rate:g} is not certified: "
            f"{promise.obstacle}."
            for name, label, promise in self.each()
            if not promise.certified
        ]


@dataclass(frozen=True)
class DeferralRule:
    """Which images go to a person, and why. A threshold that is left out defers nothing."""

    max_ood_score: float = math.inf
    min_confidence: float = 0
    miss_probabilities: Mapping[int, float] = field(default_factory=dict)  # By the class's index.

    @classmethod
    def of(cls, promises: Promises, classes: Sequence[str]) -> Self:
        misses = {classes.index(name): each.threshold for name, each in promises.max_miss.items()}
        return cls(promises.ood_rate.threshold, promises.max_error.threshold, misses)

    def reasons(self, probabilities: Floats, ood_score: Floats) -> dict[Reason, Mask]:
        """(N, K) and (N,) → for each reason, (N,): the images that it applies to."""
        missed = np.zeros(len(probabilities), bool)
        for index, least in self.miss_probabilities.items():
            probable = probabilities[:, index] >= np.float64(least)
            missed |= probable & (probabilities.argmax(axis=1) != index)
        return {
            "ood": ood_score > np.float64(self.max_ood_score),
            "low_confidence": probabilities.max(axis=1) < np.float64(self.min_confidence),
            "possible_miss": missed,
        }

    def flags(self, rows: Rows) -> tuple[Mask, Mask]:
        """The scored images that are out of distribution, and those deferred for any reason."""
        reasons = self.reasons(rows.probabilities, rows.ood_score)
        return reasons["ood"], np.logical_or.reduce(list(reasons.values()))

    def accepts(self, rows: Rows) -> Mask:
        return ~self.flags(rows)[1]
