"""The flags that are also keywords, for type checkers. Their checks are the flags' own."""

from collections.abc import Mapping, Sequence
from os import PathLike
from re import Pattern
from typing import Any, Literal, TypeAlias, TypedDict

AnyPath: TypeAlias = str | PathLike[str]
DeviceChoice: TypeAlias = Literal["auto", "cuda", "cpu"]


class RateKeywords(TypedDict, total=False):
    ood_rate: float | None
    max_error: float | None
    max_defer: float | None
    max_miss: Mapping[str, float] | None
    coverage: float | None
    class_coverage: float | None


class AppKeywords(RateKeywords, total=False):
    device: DeviceChoice
    api_key: str | None
    max_sources: int
    capture: AnyPath | None
    audit_rate: float
    max_capture_bytes: int
    max_body_bytes: int
    max_pixels: int
    max_images: int
    max_json_depth: int
    max_held_bytes: int
    max_decode_bytes: int
    max_wait: float
    deadline: float
    upload_timeout: float


class FitKeywords(RateKeywords, total=False):
    classes: Sequence[str] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    size: int | Sequence[int] | None
    crop: float | None
    whole_frame: bool
    interpolation: Literal["bilinear", "bicubic", "lanczos"] | None
    new_last_layer: bool
    features: str | None
    heads: int | Literal["auto"]
    recipe: Literal["default", "thesis"]
    precision: Literal["fp32", "fp16", "int8"]
    corrupted_images: int | None
    image_root: AnyPath | None
    label_column: str | None
    group_column: str | None
    group_pattern: str | Pattern[str] | None
    seed: int
    cache: AnyPath | None


def refuse_unknown(function: str, keywords: Mapping[str, object], known: Any) -> None:
    """As Python would, if they were written out in the signature."""
    if unknown := [name for name in keywords if name not in known.__annotations__]:
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
