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
from typing import Any, NamedTuple

from benchmarks.lists import read_list
from benchmarks.scoring import print_figures, score
from demur.cli import main as demur
from demur.service.review.upkeep import INTERVAL
from tests.harness.server import Server, serve

KEY = "benchmark"
LABELS = 100  # Of the new camera's images.
NEW_CLASS_IMAGES = 40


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


def attempt(*words: object) -> str | int | None:
    """The command's exit status or message."""
    try:
        run(*words)
    except SystemExit as stop:
        return stop.code
    return 0


def until_alarm(server: Server, labels: list[tuple[str, str]]) -> float:
    """Gives all the labels, and says how many of them the alarm took."""
    found = float("inf")
    for count, (capture_id, label) in enumerate(labels, start=1):
        feed_back(server, capture_id=capture_id, label=label)
        if count < found:
            time.sleep(3 * INTERVAL)
            live = server.client.get("/model").json()["live"]
            found = count if any(rate.get("violated") for rate in live.values()) else found
    return found


def send(server: Server, traffic: Sequence[Photo]) -> list[tuple[str, str]]:
    answers = server.answers([photo.path.read_bytes() for photo in traffic], batch=5)
    return [(a["capture_id"], photo.label) for a, photo in zip(answers, traffic, strict=True)]


def another_camera(old: Path, roles: dict[str, list[Photo]], folder: Path, random: Random) -> None:
    """The test images are the old camera's traffic. Shifted ones that were not sent are fresh."""
    before, shifted = (random.sample(roles[role], len(roles[role])) for role in ("test", "shifted"))
    after, fresh = shifted[:LABELS], shifted[LABELS:]
    folder.mkdir()
    link, captured, new = folder / "current", folder / "captured", folder / "new"
    link.symlink_to(old)
    flags = ["--audit-rate", "1", "--review-key", KEY, "--workers", "1", "--deadline", "120"]
    with serve(link, "--capture", str(captured), *flags) as server:
        for capture_id, label in send(server, before):
            feed_back(server, capture_id=capture_id, label=label)
        figures = {"labels until the alarm": str(until_alarm(server, send(server, after)))}
        update = "update", link, "--data", captured, "--out", new
        figures["update"] = str(refused := attempt(*update))
        if refused:
            run(*update, "--max-error", "auto", "--ood-rate", "auto")
        compare = "compare", link, new, "--data", captured
        figures["compare"] = (
            f"{attempt(*compare)}, and {attempt(*compare, '--allow-looser')} if allowed"
        )
        figures["accuracy before"] = measured(server, fresh)["accuracy"]
        link.unlink()
        link.symlink_to(new)
        server.process.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 120
        while not server.client.get("/model").json()["model"].startswith("new@"):
            assert time.monotonic() < deadline, "The reload failed."
            time.sleep(0.5)
        figures["certified on"] = str(server.client.get("/model").json()["calibration_images"])
        print(f"\n{folder.name}")
        print_figures(figures | measured(server, fresh))


def measured(server: Server, photos: Sequence[Photo]) -> dict[str, str]:
    answers = server.answers([photo.path.read_bytes() for photo in photos], batch=5)
    return score(answers, [photo.label for photo in photos], server.client.get("/model").json())


def new_class(name: str, old: Path, roles: dict[str, list[Photo]], random: Random) -> None:
    """The first of the largest unknown classes."""
    [(label, _)] = Counter(photo.label for photo in roles["unknown"]).most_common(1)
    photos = [photo for photo in roles["unknown"] if photo.label == label]
    random.shuffle(photos)
    new = old.with_name(f"{name}-with-class")
    taught = table(photos[:NEW_CLASS_IMAGES], old.with_name(f"{name}-taught.csv"))
    run("update", old, "--data", taught, "--out", new, "--max-error", "auto")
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
        for row in read_list(file):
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
            for seed in range(arguments.draws):
                another_camera(old, roles, work / f"{name}-{seed}", Random(seed))


if __name__ == "__main__":
    main()
