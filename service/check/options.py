"""Every setting of `demur check`."""

import os
from pathlib import Path

from pydantic import BaseModel, Field

from service.core.devices import Device
from service.core.shipped import BundlePath


class CheckOptions(BaseModel):
    """Test a bundle on this machine's GPU. The exit status is 3 when a test fails."""

    model: BundlePath = Field(
        default_factory=lambda: Path(os.environ.get("DEMUR_MODEL") or "mnist"),
        validate_default=True,
        description="the bundle: a folder, or a shipped name (default: DEMUR_MODEL, or mnist)",
    )
    device: Device = Field("cuda", description="cpu runs the same tests with no GPU")
    images: Path | None = Field(
        None, description="a folder of your images to test on (default: synthetic ones)"
    )
    seconds: float = Field(10, gt=0, le=3600, description="spent on each of the two timings")
