"""Every serving setting. Each is a flag and an environment variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from demur.service.core.bundle import BundlePath
from demur.service.core.devices import DeviceChoice
from demur.service.core.promises import Rates
from demur.service.review.capture import CaptureOptions
from demur.service.runtime.admission import Limits


class ModelSettings(BaseSettings, Rates):
    """Which model answers, where, and under which promises."""

    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True)

    model: BundlePath = Field(
        Path("mnist"), description="a bundle's folder, or a shipped one's name"
    )
    device: DeviceChoice = Field(
        "auto", description="auto takes CUDA when it works; cuda refuses to start without it"
    )


class Settings(CaptureOptions, Limits, ModelSettings):
    """Serve a bundle over HTTP. Each flag is also an environment variable, DEMUR_<FLAG>."""

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    workers: PositiveInt | None = Field(
        None, description="processes (default: one a core for a light model on the CPU, else one)"
    )
    api_key: SecretStr | None = Field(
        None, description="require `Authorization: Bearer <key>` on all but the probes and the page"
    )
    max_sources: int = Field(
        50, ge=0, le=1000, description="most values of `?source=` that get metrics of their own"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="least severe messages to log; info has a line for each request"
    )

    @field_validator("api_key", mode="before")
    @classmethod
    def _usable_in_a_header(cls, key: object) -> object:
        """A key read from a file often ends in a line break, which no header could match."""
        if not isinstance(key, str):
            return key
        if key.isspace():
            raise ValueError("a key needs more than white space")
        return key.strip() or None
