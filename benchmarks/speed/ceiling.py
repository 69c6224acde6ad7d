"""Decoding and onnxruntime with no server: one single-threaded process on each core."""

import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from threading import Barrier

import numpy as np

from demur.bundle.folder import read_bundle
from demur.images.decoding import decode
from demur.inference.devices import available_cores
from demur.inference.engine import Engine

BATCHES = (1, 4, 32)


def ceiling(bundle: Path, files: Sequence[bytes], batch: int, seconds: float) -> float:
    """Images a second."""
    cores, context = available_cores(), get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(cores, context) as pool:
        job = partial(_rate, bundle, files, batch, seconds, manager.Barrier(cores))
        return sum(future.result() for future in [pool.submit(job) for _ in range(cores)])


def _rate(
    folder: Path, files: Sequence[bytes], batch: int, seconds: float, all_warm: Barrier
) -> float:
    bundle, stream = read_bundle(folder), cycle(files)
    engine, rule = Engine(bundle.graph, "cpu", batch, threads=1), bundle.manifest.decode

    def step() -> None:
        engine.run(np.stack([decode(file, rule) for file in islice(stream, batch)]))

    step()
    all_warm.wait()
    started, images = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        step()
        images += batch
    return images / elapsed
