"""Review that has run for long: what many labels cost, and what a failing label store does.

It needs Linux, wrk and PostgreSQL, and runs its own servers on loopback.
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psutil

from benchmarks.scoring import print_figures
from benchmarks.speed.load import wrk
from demur.bundle.folder import read_bundle
from demur.data.labels import LabelStore
from demur.data.verdicts import Journal, JournalEntry
from demur.images.decoding import pixels_of
from demur.inference.answers import Answer
from demur.inference.predictor import Predictor
from tests.harness import store_faults
from tests.harness.postgres import postgres
from tests.harness.server import Server, serve, until
from tests.harness.store_faults import FLAGS, KEY, Fault, Trial

MODEL = Path("models/mnist")
IMAGE = Path("examples/seven.png").read_bytes()
WRONG = 0.05  # Of the labels. Each failure adds to the work of the live test.
ROUNDS, SECONDS = 5, 4


def write_captures(folder: Path, count: int) -> None:
    """A year of audit images, all labelled."""
    predictor, random = Predictor(read_bundle(MODEL), device="cpu"), Random(0)
    [prediction] = predictor.predict(pixels_of(IMAGE, predictor.manifest.decode)[None])
    answer = Answer.of(prediction, predictor, 5, False).model_dump()
    record, now = json.dumps({"bundle": predictor.bundle_id, "answer": answer}), datetime.now(UTC)
    (folder / "audit").mkdir(parents=True)

    def entry(number: int) -> JournalEntry:
        when = now - timedelta(days=365 * (1 - number / count))
        name = f"{when:%Y%m%dT%H%M%SZ}-{random.getrandbits(48):012x}"
        (folder / f"audit/{name}.audit.json").write_text(record)
        (folder / f"audit/{name}.audit.png").write_bytes(IMAGE)
        return JournalEntry(
            id=name,
            state="labelled",
            label="1" if random.random() < WRONG else "7",
            time=when.timestamp(),
            queue="audit",
            file=f"audit/{name}.audit.png",
            model=predictor.bundle_id,
            position=number + 1,
            audited=(number + 1, 0),
            answer=answer,
        )

    Journal(folder).create(map(entry, range(count)))


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def is_open(server: Server) -> bool:
    return server.client.post("/review/labels", headers=KEY).is_success


def label_one(server: Server) -> float:
    """The seconds that the feedback took, for an image that this audit drew."""
    while not (answer := server.client.post("/predict", content=IMAGE).json()).get("capture_id"):
        pass
    body = {"capture_id": answer["capture_id"], "label": "7"}
    reply = server.client.post("/feedback", json=body, headers=KEY).raise_for_status()
    return reply.elapsed.total_seconds()


def measure(server: Server) -> dict[str, float]:
    """Just after a label has come, so that the live error is worked out again."""
    [worker], figures = server.workers(), {"ms for feedback": 1000 * label_one(server)}
    request = server.client.build_request("POST", "/predict", content=IMAGE)
    score = server.client.send(request).json()["ood_score"]
    reading = wrk([request], [score], 16, SECONDS)
    before = cpu_seconds(worker)
    for _ in range(50):
        server.client.get("/metrics").raise_for_status()
    return figures | {
        "ms of CPU for a scrape": 1000 * (cpu_seconds(worker) - before) / 50,
        "predictions a second": reading.rate,
        "ms at p99": reading.p99,
        "MB of memory": worker.memory_info().rss / 1e6,
    }


def scale(work: Path, counts: list[int]) -> None:
    """The services take turns, so that both meet the same noise."""
    flags = [*FLAGS, "--audit-rate", "0.01", "--workers", "1", "--max-capture-bytes", str(2**40)]
    with ExitStack() as stack:
        servers = {}
        for count in counts:
            if not (folder := work / str(count)).exists():
                write_captures(folder, count)
                started = time.perf_counter()
                with closing(LabelStore(folder)) as store:
                    store.open()
                print(f"A store of {count:,} was built in {time.perf_counter() - started:.0f} s.")
            servers[count] = stack.enter_context(serve(MODEL, "--capture", str(folder), *flags))
            until(partial(is_open, servers[count]))
        rounds = [{count: measure(each) for count, each in servers.items()} for _ in range(ROUNDS)]
        for count, server in servers.items():
            status = Path(f"/proc/{server.workers()[0].pid}/status").read_text()
            figures = {k: statistics.median(r[count][k] for r in rounds) for k in rounds[0][count]}
            figures["MB at the peak"] = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            figures["seconds to start"] = server.seconds_to_ready
            for route in ("next?queue=audit&reviewer=a", "labels?disputed=true", "promises"):
                reply = server.client.post(f"/review/{route}", headers=KEY).raise_for_status()
                figures[f"seconds for {route.partition('?')[0]}"] = reply.elapsed.total_seconds()
            print(f"\n{server.client.get('/model').json()['live']['audit']['labelled']:,} labels")
            print_figures({name: f"{value:.4g}" for name, value in figures.items()})


@contextmanager
def filled(disk: Path) -> Iterator[None]:
    if shutil.disk_usage(disk).total > 2**30:
        raise SystemExit(f"{disk} is on a large disk, and this trial would fill it. Mount a tmpfs.")
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    try:
        yield
    finally:
        (disk / "filler").unlink()


def withstand(name: str, fault: Fault, folder: Path, url: str | None, seconds: float) -> None:
    flags = ["--capture", str(folder), "--workers", "2", *FLAGS]
    with serve(MODEL, *flags, *(["--review-database", url] if url else [])) as server:
        with (trial := Trial(server, IMAGE)).running(clients=2, pause=0.02):
            with fault():
                time.sleep(seconds / 2)
                trial.kill_a_worker()
                time.sleep(seconds / 2)
            trial.wait_for_labels(30)
        with ExitStack() as again:
            if name.endswith("paused"):
                again.enter_context(fault())
            started = time.perf_counter()
            server.process.terminate()
            server.process.wait()
            stopping = time.perf_counter() - started
    print(f"\n{name}")
    print_figures(
        {
            "predictions": str(dict(trial.predictions)),
            "labels lost": f"{len(trial.lost(folder, url))} of {len(trial.acknowledged)}",
            "scrapes without the alarm": f"{trial.scrapes[False]} of {trial.scrapes.total()}",
            "causes given": ", ".join(sorted(trial.causes)),
            "slowest seconds": str({k: round(v, 2) for k, v in trial.slowest.items()}),
            "seconds to stop": f"{stopping:.1f}",
        }
    )
    shutil.rmtree(folder)


def faults(disk: Path, seconds: float) -> None:
    on_disk = disk / "captured"
    for name, fault in (
        ("SQLite locked", partial(store_faults.locked, on_disk, None)),
        ("SQLite full", partial(filled, disk)),
        ("SQLite deleted", partial(store_faults.deleted, on_disk, None)),
    ):
        withstand(name, fault, on_disk, None, seconds)
    with postgres(disk) as server, TemporaryDirectory() as elsewhere:
        for name in ("stopped", "paused", "locked", "deleted", "full"):
            folder, url = Path(elsewhere, name), server.new_database()
            choices: dict[str, Fault] = {
                "stopped": partial(store_faults.stopped, server),
                "paused": server.paused,
                "locked": partial(store_faults.locked, folder, url),
                "deleted": partial(store_faults.deleted, folder, url),
                "full": partial(filled, disk),
            }
            withstand(f"PostgreSQL {name}", choices[name], folder, url, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.review", description=__doc__)
    trials = parser.add_subparsers(dest="trial", required=True)
    many, failing = trials.add_parser("scale"), trials.add_parser("faults")
    many.add_argument("work", type=Path, help="a folder with room for 3 GB")
    many.add_argument("--labels", type=int, nargs="+", default=[2000, 200_000])
    failing.add_argument("disk", type=Path, help="an empty file system of 300 MB, which it fills")
    failing.add_argument("--seconds", type=float, default=12, help="that each fault lasts")
    arguments = parser.parse_args()
    if arguments.trial == "scale":
        scale(arguments.work, arguments.labels)
    else:
        faults(arguments.disk, arguments.seconds)


if __name__ == "__main__":
    main()
