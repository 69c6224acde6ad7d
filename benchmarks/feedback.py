"""The loop on real photographs: another camera, the alarm, an update; and a new class.

The lists are those of `benchmarks.photographs`. Their own labels stand in for a reviewer's.
"""

import argparse
import csv
import json
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from random import Random
from statistics import mean, median
from typing import Any, NamedTuple

from demur.cli import main as demur
from demur.service.review.live import FRESH_FOR
from tests.harness.server import Server, serve

KEY = "benchmark"
LABELS = 50
NEW_CLASS_IMAGES = 40
ORDERS = 3  # In which each draw's traffic is labelled until the alarm.


class Photo(NamedTuple):
    path: Path
    label: str


def run(*words: object) -> None:
    with redirect_stdout(sys.stderr):
        demur(list(map(str, words)))


def table(photos: Sequence[Photo], file: Path) -> Path:
    with file.open("w", newline="") as output:
        csv.writer(output).writerows([Photo._fields, *photos])
    return file


def compared(old: Path, new: Path, photos: Sequence[Photo]) -> dict[str, Any]:
    report = new.with_suffix(".json")
    with suppress(SystemExit):  # The report has the objections.
        run("compare", old, new, "--data", table(photos, new.with_suffix(".csv")), "--json", report)
    comparison: dict[str, Any] = json.loads(report.read_text())
    return comparison


def feed_back(server: Server, **body: object) -> None:
    headers = {"authorization": f"Bearer {KEY}"}
    server.client.post("/feedback", json=body, headers=headers).raise_for_status()


def until_alarm(
    server: Server, labels: list[tuple[str, str]], only: str | None
) -> tuple[float, str]:
    """The labels that it took, and the promise. They are then taken back."""
    found, count = [], 0
    for count, (capture_id, label) in enumerate(labels[: 2 * LABELS], start=1):  # noqa: B007
        feed_back(server, capture_id=capture_id, label=label)
        time.sleep(FRESH_FOR)
        live = server.client.get("/model").json()["live"]
        if found := [n for n, rate in live.items() if rate.get("violated") and only in (None, n)]:
            break
    for capture_id, _ in labels[:count]:
        feed_back(server, capture_id=capture_id, undo=True)
    return (count, found[0]) if found else (float("inf"), "none")


def send(server: Server, traffic: Sequence[Photo]) -> list[tuple[str, str]]:
    answers = server.answers([photo.path.read_bytes() for photo in traffic], batch=5)
    return [(a["capture_id"], photo.label) for a, photo in zip(answers, traffic, strict=True)]


def another_camera(old: Path, shifted: list[Photo], folder: Path, random: Random) -> dict[str, Any]:
    """Half of the shifted images are traffic, and the other half measure the update."""
    photos = random.sample(shifted, len(shifted))
    traffic, rest = photos[::2], photos[1::2]
    folder.mkdir()
    link, captured, new = folder / "current", folder / "captured", folder / "new"
    link.symlink_to(old)
    flags = ["--audit-rate", "1", "--review-key", KEY, "--workers", "1", "--deadline", "120"]
    with serve(link, "--capture", str(captured), *flags) as server:
        labels = send(server, traffic)
        alarms = [
            until_alarm(server, random.sample(labels, len(labels)), None) for _ in range(ORDERS)
        ]
        for capture_id, label in random.sample(labels, LABELS):
            feed_back(server, capture_id=capture_id, label=label)
        run("update", old, "--data", captured, "--out", new)
        comparison = compared(old, new, rest)
        link.unlink()
        link.symlink_to(new)
        server.process.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 120
        while server.client.get("/model").json()["model"] != comparison["new"]:
            assert time.monotonic() < deadline, "The reload failed."
            time.sleep(0.5)

    # An operator who takes the flags for false alarms calibrates them away, with no labels.
    run("calibrate", old, "--data", captured / "audit", "--out", folder / "calibrated")
    with serve(folder / "calibrated", "--capture", str(folder / "later"), *flags) as server:
        labels = send(server, rest)
        errors = [
            until_alarm(server, random.sample(labels, len(labels)), "max_error")[0]
            for _ in range(ORDERS)
        ]
    return {"alarms": alarms, "errors": errors, **comparison}


def print_camera(name: str, draws: list[dict[str, Any]]) -> None:
    alarms = [alarm for draw in draws for alarm in draw["alarms"]]
    counts, errors = [count for count, _ in alarms], [n for draw in draws for n in draw["errors"]]
    print(f"{name}: labels until the alarm: median {median(counts)} of {sorted(counts)}")
    print(f"{name}: the promise that alarmed: {dict(Counter(promise for _, promise in alarms))}")
    print(
        f"{name}: calibrated without labels, until max_error alarms: {median(errors)} of {errors}"
    )
    for measures in zip(*(draw["measures"] for draw in draws), strict=True):
        old, new = (
            [round(100 * m[s]["value"], 1) for m in measures if m[s]] for s in ("old", "new")
        )
        print(f"{name}: {measures[0]['name']}, %: {old} → {new}")
    gains = [100 * draw["measures"][0]["difference"]["value"] for draw in draws]
    print(f"{name}: points won back by {LABELS} labels: {mean(gains):.1f}")
    for draw in draws:
        promises = [(p["name"], round(p["rate"], 3), p["standing"]) for p in draw["new_promises"]]
        print(f"{name}: {promises}; objections: {draw['objections']}", flush=True)


def new_class(name: str, old: Path, roles: dict[str, list[Photo]], random: Random) -> None:
    """The first of the largest unknown classes."""
    [(label, _)] = Counter(photo.label for photo in roles["unknown"]).most_common(1)
    photos = [photo for photo in roles["unknown"] if photo.label == label]
    random.shuffle(photos)
    new = old.with_name(f"{name}-with-class")
    taught = table(photos[:NEW_CLASS_IMAGES], old.with_name(f"{name}-taught.csv"))
    run("update", old, "--data", taught, "--out", new)
    classes = compared(old, new, roles["test"] + photos[NEW_CLASS_IMAGES:])["classes"]
    [added] = (each["new"] for each in classes if each["name"] == label)
    before, after = (
        100
        * sum(each[side]["count"] for each in classes if each["name"] != label)
        / sum(each[side]["of"] for each in classes if each["name"] != label)
        for side in ("old", "new")
    )
    print(
        f"{name}: new class {label!r}: {added['count']} of {added['of']} right "
        f"({added['value']:.1%}); old classes {before:.1f}% → {after:.1f}%",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lists", nargs="+", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a new folder")
    parser.add_argument("--backbone", default="timm:resnet18.a1_in1k")
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    work.mkdir()
    for file in arguments.lists:
        name, roles = file.stem, dict[str, list[Photo]]()
        for row in csv.DictReader(file.read_text().splitlines()):
            path = (arguments.images / name / row["path"]).absolute()
            roles.setdefault(row["role"], []).append(Photo(path, row["label"]))
        old, train = work / name, table(roles["train"], work / f"{name}-train.csv")
        run(
            "fit",
            "--data",
            train,
            "--backbone",
            arguments.backbone,
            "--corrupted-images",
            0,
            "--out",
            old,
        )
        if "unknown" in roles:
            new_class(name, old, roles, Random(0))
        if "shifted" in roles:
            draws = [
                another_camera(old, roles["shifted"], work / f"{name}-{seed}", Random(seed))
                for seed in range(arguments.draws)
            ]
            print_camera(name, draws)


if __name__ == "__main__":
    main()
