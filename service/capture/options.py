"""The settings of capture, which is off until it has a folder."""

from pathlib import Path

from pydantic import BaseModel, Field, PositiveInt


class CaptureOptions(BaseModel):
    capture: Path | None = Field(
        None, description="keep deferred images, and a random audit sample, in this folder"
    )
    audit_rate: float = Field(
        0.01, ge=0, le=1, description="share of all images that the audit sample draws"
    )
    max_capture_bytes: PositiveInt = Field(
        2**30, description="disk quota of the capture folder, half for each of its two parts"
    )
