"""The time and peak memory of `demur predict`, for a few files and for very many.

python -m benchmarks.predict mnist.npz
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from tests.harness.server import png


def measure(folder: Path, model: str) -> str:
    command = [sys.executable, "-m", "demur", "predict", "--model", model, str(folder)]
    started, resident, answers = time.perf_counter(), [], 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        before = os.times()
        for answers, _ in enumerate(process.stdout, start=1):
            if answers % 100 == 1:
                with suppress(psutil.Error):
                    resident.append(psutil.Process(process.pid).memory_info().rss / 2**20)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return (
        f"{answers:>8,} answers in {time.perf_counter() - started:5.1f} s ({cpu:5.1f} s of CPU); "
        f"{resident[0]:.0f} MiB at the first, {max(resident):.0f} MiB at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a .npz with x_test")
    parser.add_argument("--model", default="mnist")
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 100_000])
    arguments = parser.parse_args()
    images = cycle([png(image) for image in np.load(arguments.data)["x_test"][:1000]])
    for files in arguments.files:
        with TemporaryDirectory() as folder:
            for number in range(files):
                Path(folder, f"{number:06}.png").write_bytes(next(images))
            print(measure(Path(folder), arguments.model))


if __name__ == "__main__":
    main()
