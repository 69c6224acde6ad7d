"""The `demur` command. Each subcommand is imported only when run, so serving needs no torch."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from demur import __version__

COMMANDS = {
    "serve": ("service.server.supervisor", "serve a bundle over HTTP"),
    "predict": ("commands.predict", "answer image files and folders, with no server"),
    "decisions": ("commands.decisions", "find recorded decisions, or report on a shift"),
    "fit": ("training.fit", "fit a bundle to a classifier and its data"),
    "evaluate": ("training.evaluate", "measure a bundle on labelled and foreign images"),
    "calibrate": ("commands.calibrate", "renew a bundle's promises on your own traffic"),
    "update": ("training.update", "refit a bundle with new labels, without its old images"),
    "compare": ("commands.compare", "tell whether a new bundle may replace an old one"),
    "export-queue": (
        "commands.label_studio:export",
        "write waiting captures for Label Studio",
    ),
    "import-labels": ("commands.label_studio:read_back", "take in Label Studio's export"),
    "check": ("service.check", "test that this machine's GPU runs a bundle rightly and fast"),
}


def import_part(name: str) -> ModuleType:
    """A module under `demur`. One that needs the `train` extra says so."""
    try:
        return import_module(f"demur.{name}")
    except ModuleNotFoundError as error:
        if not name.startswith("training."):
            raise
        package = (error.name or "").partition(".")[0]
        raise ImportError(
            f"{package} is not installed. It comes with: pip install 'demur[train]'"
        ) from None


def _import_for_good(name: str) -> ModuleType:
    """In a process of our own. Collecting among torch's objects takes seconds, and frees none."""
    gc.disable()
    try:
        return import_part(name)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="demur", description="Know when not to trust a model.")
    parser.add_argument("--version", action="version", version=f"demur {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    arguments, rest = parser.parse_known_args(argv)
    module, _, function = COMMANDS[arguments.command][0].partition(":")
    try:
        command = import_part(module) if argv is not None else _import_for_good(module)
    except ImportError as error:
        sys.exit(f"demur {arguments.command}: {error}")
    getattr(command, function or "main")(rest)
