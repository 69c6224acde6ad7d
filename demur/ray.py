"""Demur on Ray Serve: `serve run demur.ray:app model=mnist`."""

from collections.abc import Mapping

try:
    from ray.serve import Application
except ImportError as error:
    raise ImportError("Ray Serve is missing. It comes with: pip install 'demur[ray]'") from error

from demur.errors import SettingError
from demur.model import AppKeywords
from demur.service.api.app import standalone_settings
from demur.service.server.ray import bind

__all__ = ["app"]


def app(settings: Mapping[str, object]) -> Application:
    """The routes of `demur serve`, as a Ray Serve application whose replicas are named `Demur`.

    Args:
        settings: `model`, `log_level` and the keywords of `demur.create_app`. What is left out
            comes from the variable `DEMUR_<FLAG>` here, or else takes its default.

    Raises:
        SettingError: A setting is unknown, is Ray's to decide, or is out of range.
    """
    if unknown := settings.keys() - {"model", "log_level", *AppKeywords.__annotations__}:
        raise SettingError(
            f"`{min(unknown)}` is not a setting of Demur on Ray. The address and the number of "
            "replicas belong in Ray Serve's own configuration."
        )
    return bind(standalone_settings(settings))
