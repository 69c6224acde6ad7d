"""What a bundle promises, and the thresholds that keep it."""

from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict, Field

from service.core.thresholds import DELTA

SCOPE = (
    f"Each limit holds with {1 - DELTA:.0%} confidence, and coverage on average, for traffic like "
    "the calibration images and for no other."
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
