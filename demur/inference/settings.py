"""The settings that `demur serve` and `demur predict` share. Each is a flag and a variable."""

from pathlib import Path
from typing import Annotated

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from demur.bundle.folder import BundlePath
from demur.inference.devices import DeviceChoice
from demur.options import Once
from demur.promises.rates import Rates


class ModelSettings(BaseSettings, Rates):
    """Which model answers, where, and under which promises."""

    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True)

    model: Annotated[BundlePath, Once] = Field(
        Path("mnist"), description="a bundle's folder, or a shipped one's name"
    )
    device: DeviceChoice = Field(
        "auto", description="auto takes CUDA when it works; cuda refuses to start without it"
    )
