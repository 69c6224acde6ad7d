"""The app with no supervisor, for a process that somebody else runs."""

from collections.abc import Mapping

from fastapi import FastAPI

from service.api.app import create_app
from service.capture.keeper import check_capture_folder
from service.core.bundle import read_bundle
from service.core.keywords import from_keywords
from service.server.loading import announce, load
from service.settings import Settings


def standalone_settings(keywords: Mapping[str, object]) -> Settings:
    """The supervisor's variables are not read. Kubernetes may set `DEMUR_PORT` to a URL."""
    unused = {name: Settings.model_fields[name].default for name in ("host", "port", "workers")}
    return from_keywords(Settings, {**unused, **keywords})


def standalone_app(settings: Settings) -> FastAPI:
    """Checked and warm. It leaves logging and signals alone, and its lifespan need not be run."""
    check_capture_folder(settings)
    predictor = load(read_bundle(settings.model), settings)
    announce(predictor)
    return create_app(predictor, settings)
