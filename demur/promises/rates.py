"""The rates that a user asks for, and the promises made of them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_settings import NoDecode

from demur.errors import PromiseError
from demur.options import Repeated, flag

DEFAULT_OOD_RATE = 0.05
DEFAULT_COVERAGE = 0.95

Share = Annotated[float, Field(ge=1e-9, le=1 - 1e-9)]

DELTA = 0.05  # The chance that the calibration images were unlucky enough to break a promise.


class Rates(BaseModel):
    """A rate left at None was not asked for, and takes its default."""

    ood_rate: Share | None = Field(
        None,
        description="largest share of familiar images, or of good parts, that may be flagged "
        f"(default: the bundle's, else {DEFAULT_OOD_RATE}); update and calibrate also take auto",
    )
    max_error: Share | None = Field(
        None,
        description="largest share of the answers given without deferral that may be wrong "
        "(default: the bundle's; else, if no other limit is given, half the model's error or as "
        "near to that as the data can certify); update and calibrate also take auto, which accepts "
        "a looser limit where the images cannot hold the one in force",
    )
    max_defer: Share | None = Field(
        None, description="largest share of images that may be deferred, in place of --max-error"
    )
    max_miss: Annotated[dict[str, Share] | None, NoDecode] = Field(
        None,
        description="CLASS=RATE: largest share of that class that may be accepted under another "
        "label; give it once for each class",
    )
    max_escape: Annotated[dict[str, Share] | None, NoDecode] = Field(
        None,
        description="CLASS=RATE: largest share of the other classes' images that may be accepted "
        "as that class; give it once for each class",
    )
    accept_only: Annotated[list[str] | None, NoDecode, Repeated] = Field(
        None, description="defer every answer but this class; give it once for each class"
    )
    coverage: Share | None = Field(
        None,
        description="share of prediction sets that must hold the true class "
        f"(default: the bundle's, else {DEFAULT_COVERAGE})",
    )
    class_coverage: Share | None = Field(
        None, description="share of each class's images whose prediction set must hold that class"
    )

    @field_validator("max_miss", "max_escape", mode="before")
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

    @field_validator("accept_only", mode="before")
    @classmethod
    def _read_names(cls, value: Any) -> Any:
        """One text is one class, whatever it holds."""
        names = [value] if isinstance(value, str) else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            return value
        return [unicodedata.normalize("NFC", name.strip()) for name in names]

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
        for name in given.keys() & {"max_miss", "max_escape"}:
            given[name] = (getattr(fallback, name) or {}) | given[name]
        return fallback.model_copy(update=given)

    def states(self, name: str, label: str | None) -> bool:
        value = getattr(self, name)
        return label in value if isinstance(value, dict) else value is not None

    def check_classes(self, classes: Sequence[str]) -> None:
        unknown = [
            f"{flag(rate)}: the model has no class {name!r}."
            for rate in ("max_miss", "max_escape", "accept_only")
            for name in getattr(self, rate) or ()
            if name not in classes
        ]
        if unknown:
            raise PromiseError(f"{' '.join(unknown)} It has {list(classes[:20])}.")

    def check_for_inspection(self, good: str) -> None:
        """A rate over good parts and defects together changes with the share of defects."""
        if pooled := [flag(n) for n in ("max_error", "max_defer", "coverage") if getattr(self, n)]:
            raise PromiseError(
                f"{pooled[0]} depends on how common defects are, which an inspection's images do "
                f"not show. Limit false alarms with --ood-rate, and escapes with --max-escape "
                f"{good}=RATE."
            )


class Promise(BaseModel):
    model_config = ConfigDict(frozen=True)

    rate: float = Field(
        description="The promised share, from 0 to 1. It is a minimum for `coverage` and "
        "`class_coverage`, and a maximum for the others."
    )
    threshold: float = Field(
        description="The cut-off that is to keep `rate`, on `ood_score` or on a probability. Each "
        "field of `Promises` says how its own is applied."
    )
    certified: bool = Field(description="When false, the threshold promises nothing.")
    obstacle: str | None = Field(None, description="Why it is not certified.")
    images_needed: int | None = Field(
        None, description="About how many calibration images would certify it, if any number would."
    )


class Promises(BaseModel):
    model_config = ConfigDict(frozen=True)

    good: str | None = Field(
        None,
        description="Only in inspection: the good class. `ood` is then any other label too, "
        "`ood_rate` is about good parts, and `possible_escape` is `ood_score` ≥ threshold.",
        exclude_if=lambda value: value is None,
    )
    ood_rate: Promise = Field(description="`ood` is `ood_score` > threshold.")
    max_error: Promise | None = Field(
        None, description="`low_confidence` is `confidence` < threshold. Null in inspection."
    )
    coverage: Promise | None = Field(
        None,
        description="`prediction_set` has the top class and each with probability ≥ threshold. "
        "Null in inspection.",
    )
    max_defer: Promise | None = Field(
        None, description="When asked for, it sets the threshold, and `max_error` reports on it."
    )
    max_miss: dict[str, Promise] = Field(
        {},
        description="By class. `possible_miss` is another label while this class's probability "
        "is ≥ threshold.",
    )
    max_escape: dict[str, Promise] = Field(
        {}, description="By class. `possible_escape` is this label with `confidence` ≤ threshold."
    )
    accept_only: list[str] = Field(
        [], description="If there are any, `class_needs_review` is every other label."
    )
    class_coverage: dict[str, Promise] = Field(
        {}, description="By class. `prediction_set` also has it when its probability ≥ threshold."
    )

    def each(self) -> Iterator[tuple[str, str | None, Promise]]:
        """Every promise with its name, and its class if it is about one."""
        for name, value in self:
            if isinstance(value, Promise):
                yield name, None, value
            elif isinstance(value, dict):
                yield from ((name, label, promise) for label, promise in value.items())

    @property
    def has_sets(self) -> bool:
        """With no promise of coverage, a prediction set would mean nothing."""
        return bool(self.coverage or self.class_coverage)

    def get(self, name: str, label: str | None) -> Promise | None:
        found: Promise | None = getattr(self, name).get(label) if label else getattr(self, name)
        return found

    def shortfalls(self) -> list[str]:
        """A sentence for each promise that is not certified."""
        return [
            f"{name}{f' of {label!r}' if label else ''} {promise.rate:g} is not certified: "
            f"{promise.obstacle}."
            for name, label, promise in self.each()
            if not promise.certified
        ]
