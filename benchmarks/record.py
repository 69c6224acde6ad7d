"""What a decision costs to record, and how fast `demur decisions` is on a large record.

python -m benchmarks.record --decisions 10000000 --days 10
"""

import argparse
import secrets
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from demur.bundle.folder import locate, read_bundle
from demur.decisions.record import Decision, Model, RecordWriter, to_milliseconds
from demur.decisions.search import RecordReader
from demur.inference.predictor import Predictor

START = datetime(2027, 1, 1, tzinfo=UTC)
WORKERS = 4
WRITTEN = 32_000

# Ten classes, with 3% deferred and 0.1% refused. The worker's decisions are spread over the day.
_FILL = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :rows)
INSERT INTO entries (
    unix_ms, model_key, part, sha256, label, confidence, ood, defer, reasons, error, request_id
)
SELECT :start + n * 86400000 / :rows, 1, printf('%s-%08d', :prefix, n), hex(randomblob(32)),
    abs(random()) % 10, 0.99, n % 33 = 0, n % 33 = 0, iif(n % 33, '', 'ood'),
    iif(n % 1000, NULL, 'damaged_image'), hex(randomblob(16))
FROM numbers
"""


def decision(model: Model, part: str) -> Decision:
    digest, request = secrets.token_hex(32), secrets.token_hex(16)
    return Decision(model, part, digest, "7", 0.99, False, False, "", request_id=request)


def writing(model: Model, group: int) -> str:
    """With random ids, which are the worst for the index."""
    decisions = [decision(model, secrets.token_hex(8)) for _ in range(WRITTEN)]
    with TemporaryDirectory() as folder, closing(RecordWriter(Path(folder))) as writer:
        wall, cpu = time.perf_counter(), time.process_time()
        for start in range(0, WRITTEN, group):
            writer.write(decisions[start : start + group])
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{1e6 * wall / WRITTEN:.0f} µs a decision ({1e6 * cpu / WRITTEN:.0f} µs of CPU)"


def fill(folder: Path, model: Model, decisions: int, days: int) -> None:
    """The writer makes each file and its first row, and SQLite makes up the others."""
    for day in range(days):
        midnight = START + timedelta(day)
        for worker in range(WORKERS):
            with closing(RecordWriter(folder)) as writer:
                writer.write([decision(model, f"first-{day}-{worker}")], midnight)
        for worker, file in enumerate(folder.glob(f"{midnight.date()}/*.sqlite")):
            values = {"rows": decisions // days // WORKERS, "start": to_milliseconds(midnight)}
            with closing(sqlite3.connect(file)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_FILL, values | {"prefix": f"{day}-{worker}"})


def command(folder: Path, *flags: str) -> tuple[float, str]:
    """The median of three runs, with Python's start; and the output."""
    line, seconds = [sys.executable, "-m", "demur", "decisions", str(folder), *flags], []
    for _ in range(3):
        started = time.perf_counter()
        output = subprocess.run(line, capture_output=True, text=True, check=True).stdout
        seconds.append(time.perf_counter() - started)
    return median(seconds), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=10_000_000)
    parser.add_argument("--days", type=int, default=10)
    arguments = parser.parse_args()
    model = Model.of(Predictor(read_bundle(locate(Path("mnist"))), device="cpu"))
    for group in (1, 8, 32):
        print(f"Writing {group} at a time: {writing(model, group)}")
    with TemporaryDirectory() as name:
        fill(folder := Path(name), model, arguments.decisions, arguments.days)
        size = sum(file.stat().st_size for file in folder.glob("*/*")) / arguments.decisions
        print(f"{arguments.decisions:,} decisions in {arguments.days} days, {size:.0f} bytes each")
        seconds, found = command(folder, "--part", part := "0-0-00000123")
        print(f"--part: {seconds:.2f} s, {len(found.splitlines())} found")
        started = time.perf_counter()
        assert RecordReader(folder).latest(part)
        print(
            f"The latest answer for a part of the oldest day: {time.perf_counter() - started:.3f} s"
        )
        day = ["--since", START.isoformat(), "--until", (START + timedelta(1)).isoformat()]
        seconds, _ = command(folder, *day, "--report", str(folder / "report.html"))
        print(f"A day's report, of {arguments.decisions // arguments.days:,}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
