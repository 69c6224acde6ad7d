"""How often a certified promise is false for the traffic that follows, in a simulated loop."""

import argparse
import warnings

import numpy as np

from tests.harness.loop import SCENARIOS, Scenario, Traffic, drift, run, sudden

FLAGS = {
    "defaults": {},
    "auto": {"max_error": "auto", "ood_rate": "auto"},
    "all": {"certify_on": "all"},
}
EDGES: dict[str, Scenario] = {
    **{f"Another camera, {n} labels": sudden(n, Traffic(camera=1)) for n in (1, 2, 5, 10, 25, 400)},
    **{f"A slight change, {n} labels": sudden(n, Traffic(camera=0.25)) for n in (25, 50, 100, 200)},
    **{
        f"15% relabelled, {n} labels": sudden(n, Traffic(relabelled=0.15))
        for n in (25, 50, 100, 200)
    },
    **{f"A drift of {size:g} times that": drift(size) for size in (0.03, 0.1, 0.3)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument(
        "--first-seed", type=int, default=1_000_000, help="the constants were chosen on lower ones"
    )
    parser.add_argument("--flags", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--edges", action="store_true", help="changes that are hard to see")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Mean of empty slice")
    print("Scenario | Flags | Written | False: errors | flags | Coverage | Deferred | Limit | Rows")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    for name, scenario in (EDGES if arguments.edges else SCENARIOS).items():
        for flags in arguments.flags:
            results = [each for seed in seeds for each in run(scenario, seed, **FLAGS[flags])]
            *shares, rows = np.nanmean(np.array(results, float), axis=0)
            print(name, flags, *(f"{x:.1%}" for x in shares), f"{rows:.0f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
