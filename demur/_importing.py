"""Imports a part of Demur when it is needed, and explains the two ways in which that fails."""

import sys
from importlib import import_module
from types import ModuleType


def import_part(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in ("service", "training") and package in sys.modules:
            raise ImportError(
                f"Demur has a package named `{package}`, and {sys.modules[package].__file__} "
                "hides it. Rename that module, or run from another folder."
            ) from None
        if name.startswith("training."):
            raise ImportError(
                f"{package} is not installed. It comes with: pip install 'demur[train]'"
            ) from None
        raise
