"""Every serving setting. Each is a flag and an environment variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

from service.core.devices import DeviceChoice
from service.core.images import MAX_PIXELS
from service.core.rates import Rates


class Settings(BaseSettings, Rates):
    """Serve a bundle over HTTP. Each flag is also an environment variable, DEMUR_<FLAG>."""

    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True)

    model: Path = Field(Path("models/mnist"), description="the bundle's folder")
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    device: DeviceChoice = Field(
        "auto", description="auto takes CUDA when it works; cuda refuses to start without it"
    )
    workers: PositiveInt = Field(1, description="processes, each with its own copy of the model")
    max_body_bytes: PositiveInt = Field(64 * 2**20, description="largest request body")
    max_pixels: PositiveInt = Field(MAX_PIXELS, description="most pixels in one image")
    max_images: PositiveInt = Field(256, description="most images in one batch request")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="least severe messages to log"
    )
