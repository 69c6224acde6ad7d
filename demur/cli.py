"""The `demur` command. Each subcommand is imported only when run, so serving needs no torch."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from demur import __version__

COMMANDS = {
    "serve": ("service.server", "serve a bundle over HTTP"),
    "fit": ("training.fit", "fit a bundle to a classifier and its data"),
    "evaluate": ("training.evaluate", "measure a bundle on labelled and foreign images"),
    "calibrate": ("training.calibrate", "renew a bundle's promises on your own traffic"),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="demur", description="Know when not to trust a model.")
    parser.add_argument("--version", action="version", version=f"demur {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    arguments, rest = parser.parse_known_args(argv)
    module, _ = COMMANDS[arguments.command]
    try:
        command = import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith("training."):
            raise
        sys.exit(
            f"demur {arguments.command}: {error.name} is not installed. "
            "Install Demur's `train` extra: pip install '.[train]'"
        )
    command.main(rest)
