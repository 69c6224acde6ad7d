"""Whether a device is as fast as it should be. Rivals take turns, and their medians count."""

import asyncio
import time
from collections.abc import Callable
from statistics import median

import numpy as np

from service.check.findings import Finding
from service.core.arrays import Pixels
from service.core.devices import open_session
from service.core.outputs import INPUT
from service.core.predictor import Predictor
from service.core.quotas import available_cores
from service.runtime.batcher import Batcher

LEAST_THROUGHPUT = 0.8  # Of bare onnxruntime's.
MOST_SWITCHING = 1.5  # Times the cost of the same batches, size by size.
LIGHT_GRAPH = 10_000_000  # Bytes. With a smaller model, Python sets the pace and not the device.

_BATCHES = 8  # Of each size, in a turn.
_LEAST_TURNS = 3


def switching(predictor: Predictor, pixels: Pixels, seconds: float) -> Finding:
    batches = [_batch(pixels, size) for size in predictor.plans] * _BATCHES
    grouped, alternating = _race(
        lambda: [predictor.run(batch) for batch in sorted(batches, key=len)],
        lambda: [predictor.run(batch) for batch in batches],
        seconds=seconds,
    )
    ratio = alternating / grouped
    detail = f"alternating sizes take {ratio:.2f} times as long (limit {MOST_SWITCHING})"
    return Finding("Switching", "ok" if ratio <= MOST_SWITCHING else "FAIL", detail)


def throughput(predictor: Predictor, graph: bytes, pixels: Pixels, seconds: float) -> Finding:
    """Single images through the batcher to their decisions, against full batches in a loop."""
    bare = open_session(graph, predictor.device, available_cores())
    batch = _batch(pixels, predictor.manifest.max_batch)
    ours, theirs = _race(
        lambda: asyncio.run(_through_batcher(predictor, [*batch] * _BATCHES)),
        lambda: [bare.run(None, {INPUT: batch}) for _ in range(_BATCHES)],
        seconds=seconds,
    )
    images, share = len(batch) * _BATCHES, theirs / ours
    detail = (
        f"{images / ours:,.0f} images a second, {share:.0%} of bare onnxruntime's "
        f"{images / theirs:,.0f} (target {LEAST_THROUGHPUT:.0%})"
    )
    if share >= LEAST_THROUGHPUT:
        return Finding("Throughput", "ok", detail)
    if len(graph) < LIGHT_GRAPH:
        return Finding("Throughput", "note", f"{detail}; the target is for heavier models")
    return Finding("Throughput", "FAIL", detail)


class _Unobserved:
    def stage_took(self, stage: str, seconds: float) -> None: ...

    def batch_ran(self, size: int) -> None: ...


async def _through_batcher(predictor: Predictor, images: list[Pixels]) -> None:
    batcher = Batcher(_Unobserved())
    running = asyncio.create_task(batcher.run())
    try:
        await asyncio.gather(*(batcher.submit(predictor, image) for image in images))
    finally:
        running.cancel()


def _race(*rivals: Callable[[], object], seconds: float) -> list[float]:
    """The median seconds of each. The median also discards a first turn that was cold."""
    turns: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(turns) < _LEAST_TURNS or time.perf_counter() < end:
        turns.append([_timed(rival) for rival in rivals])
    return [median(times) for times in zip(*turns, strict=True)]


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _batch(pixels: Pixels, size: int) -> Pixels:
    return pixels[np.arange(size) % len(pixels)]
