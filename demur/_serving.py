"""The HTTP service as an app that the caller runs."""

from typing import Unpack

from fastapi import FastAPI

from demur._keywords import AnyPath, AppKeywords, refuse_unknown
from service.server.standalone import standalone_app, standalone_settings


def create_app(model: AnyPath | None = None, **settings: Unpack[AppKeywords]) -> FastAPI:
    """The routes of `demur serve`, to mount in another app or to run under any ASGI server.

        app.mount("/vision", demur.create_app("models/mine", ood_rate=0.02))

    The model is checked and warm when this returns. The app needs no lifespan, sets up no logging
    and no signal handlers, and keeps its metrics in a registry of its own.

    Args:
        model: A bundle's folder, or the name of a shipped one.
        **settings: The flags of `demur serve`, with underscores. As there, what is left out
            comes from the variable `DEMUR_<FLAG>`, or else takes its default.

    Raises:
        DemurError: As `load` does, or because the `capture` folder cannot be written.
    """
    refuse_unknown("create_app", settings, AppKeywords)
    named = {} if model is None else {"model": model}
    return standalone_app(standalone_settings({**named, **settings}))
