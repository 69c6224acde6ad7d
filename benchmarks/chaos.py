"""Runs one chaos scenario against a server of its own, on loopback. It needs Linux."""

import argparse
from pathlib import Path

from benchmarks.scoring import print_figures
from tests.harness.chaos import faults, mixed, overload, photos

SCENARIOS = {  # With their default seconds.
    "faults": (faults.run, 600),
    "mixed": (mixed.run, 600),
    "overload": (overload.run, 40),
    "photos": (photos.run, 60),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.chaos",
        description=__doc__,
        epilog="Other flags go to `demur serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--model", type=Path, default=Path("models/mnist"))
    parser.add_argument("--seconds", type=float)
    arguments, flags = parser.parse_known_args()
    run, seconds = SCENARIOS[arguments.scenario]
    outcome = run(arguments.model, arguments.seconds or seconds, flags)
    print_figures({name.replace("_", " "): str(value) for name, value in vars(outcome).items()})


main()
