"""`demur serve --record`: what it costs, and whether it holds through kills and a full disk."""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.review import IMAGE, MODEL, filled
from benchmarks.scoring import print_figures
from benchmarks.speed.load import wrk
from tests.harness.recording import RecordTrial
from tests.harness.server import Server, serve, until

ROUNDS, SECONDS = 7, 4


def rate(server: Server, image: bytes) -> float:
    """With many parts' ids, as the service would not see one twice."""
    requests = [
        server.client.build_request("POST", f"/predict?part={number}", content=image)
        for number in range(500)
    ]
    score = server.client.send(requests[0]).json()["ood_score"]
    return wrk(requests, [score] * len(requests), 32, SECONDS).rate


def cost(bundle: Path, image: bytes) -> dict[str, str]:
    """The two services take turns, so that both meet the same noise."""
    with (
        TemporaryDirectory() as record,
        serve(bundle) as plain,
        serve(bundle, "--record", record) as recording,
    ):
        rounds = [(rate(plain, image), rate(recording, image)) for _ in range(ROUNDS)]
    without, with_record = map(statistics.median, zip(*rounds, strict=True))
    costs = sorted(1 - second / first for first, second in rounds)
    return {
        "a second": f"{without:.1f} without a record, {with_record:.1f} with one",
        "cost": f"{statistics.median(costs):.1%}, from {costs[0]:.1%} to {costs[-1]:.1%}",
    }


def faults(disk: Path) -> dict[str, str]:
    """Three times over: a worker is killed, the disk fills, and another is killed meanwhile."""
    with serve(MODEL, "--workers", "4", "--record", str(disk / "record")) as server:
        trial = RecordTrial(server, IMAGE)
        with trial.running(clients=8):
            for _ in range(3):
                trial.wait_for_answers(2000)
                server.workers()[0].kill()
                with filled(disk):
                    refused = trial.statuses[503]
                    until(lambda: trial.statuses[503] > refused + 100)  # noqa: B023
                    server.workers()[1].kill()
            trial.wait_for_answers(2000)
            for process in server.processes():
                process.kill()
    miscounted = trial.miscounted(disk / "record")
    return {
        "replies": str(dict(trial.statuses)),
        "not recorded exactly once": f"{len(miscounted)} of {len(trial.answered):,} answers",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recording", description=__doc__)
    trials = parser.add_subparsers(dest="trial", required=True)
    timing, failing = trials.add_parser("cost"), trials.add_parser("faults")
    timing.add_argument("bundle", type=Path)
    timing.add_argument("image", type=Path)
    failing.add_argument("disk", type=Path, help="an empty file system of 300 MB, which it fills")
    arguments = parser.parse_args()
    if arguments.trial == "cost":
        print_figures(cost(arguments.bundle, arguments.image.read_bytes()))
    else:
        print_figures(faults(arguments.disk))


if __name__ == "__main__":
    main()
