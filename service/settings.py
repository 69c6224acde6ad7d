"""Every serving setting. Each is a flag and an environment variable."""

import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, SecretStr, field_validator
from pydantic_settings import NoDecode

from demur.errors import SettingError
from demur.inference.settings import ModelSettings
from demur.options import Once
from demur.service.review.capture import CaptureOptions
from demur.service.runtime.admission import Limits

# It enters redirects and the script of `/docs`, so it has no character that needs escaping.
PATH_PREFIX = re.compile(r"(/(?!\.+(/|$))[\w.~-]+)*", re.ASCII)

_ORIGIN = re.compile(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d+)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class NetworkOptions(BaseModel):
    """For the proxies and the browsers that stand before the service."""

    keep_alive: int = Field(
        75,
        ge=1,
        le=86_400,
        description="seconds that an idle connection stays open; keep it above your proxy's",
    )
    root_path: str | None = Field(
        None, description="the path prefix under which a proxy offers the service, such as /vision"
    )
    trusted_proxies: Annotated[list[str] | None, NoDecode] = Field(
        None, description="addresses or networks whose X-Forwarded-* headers are believed"
    )
    cors_origins: Annotated[list[str] | None, NoDecode] = Field(
        None, description="sites whose scripts may call the service, such as https://example.com"
    )

    @field_validator("trusted_proxies", "cors_origins", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        """A variable is one string, with commas or spaces between its items."""
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("root_path")
    @classmethod
    def _is_a_prefix(cls, path: str | None) -> str | None:
        if path and not PATH_PREFIX.fullmatch(path := path.removesuffix("/")):
            raise ValueError("it must be like /vision, of letters, digits and _.~-")
        return path or None

    @field_validator("trusted_proxies")
    @classmethod
    def _are_networks(cls, proxies: list[str] | None) -> list[str] | None:
        return proxies and [str(ip_network(proxy)) for proxy in proxies]

    @field_validator("cors_origins")
    @classmethod
    def _are_origins(cls, origins: list[str] | None) -> list[str] | None:
        return origins and [_as_browsers_send_it(origin) for origin in origins]


def _as_browsers_send_it(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ValueError("an origin is a scheme, a host and perhaps a port, or * for all")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


class Settings(NetworkOptions, CaptureOptions, Limits, ModelSettings):
    """Serve a bundle over HTTP. Each flag is also an environment variable, DEMUR_<FLAG>."""

    models: Annotated[Path | None, Once] = Field(
        None, description="in place of --model: serve each bundle in this folder, under its name"
    )
    record: Path | None = Field(None, description="keep every decision in this folder")
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    workers: PositiveInt | None = Field(
        None, description="processes (default: by the model's pace)"
    )
    threads: PositiveInt | None = Field(
        None, description="the model's threads in each process (default: its share of the cores)"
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

    def __init__(self, **given: Any) -> None:
        """Either flag wins over the other's variable. Of the two variables, `models` does."""
        if "model" in given and given.setdefault("models", None):
            raise SettingError("Give --model for one bundle or --models for a folder, not both.")
        super().__init__(**given)

    @field_validator("api_key", mode="before")
    @classmethod
    def _usable_in_a_header(cls, key: object) -> object:
        """A key read from a file often ends in a line break, which no header could match."""
        if not isinstance(key, str):
            return key
        if key.isspace():
            raise ValueError("a key needs more than white space")
        return key.strip() or None
