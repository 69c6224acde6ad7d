"""`demur check`: whether this machine's GPU runs a bundle rightly and fast."""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from demur.bundle.folder import Bundle, BundlePath, read_bundle
from demur.errors import InputError
from demur.images.decoding import DecodeRule, pixels_of
from demur.images.files import walk
from demur.inference.devices import Device, available_cores, open_session, ort
from demur.inference.engine import listed
from demur.inference.predictor import TOLERANCE, Predictor, distance
from demur.service.monitoring.metrics import Metrics
from demur.service.runtime.batcher import Batcher
from demur.service.runtime.scheduling import Job
from demur.tensors import INPUT, Integers, Pixels
from demur.terminal import run_command

SOME_FAILED = 3

COUNT = 128

_THREADS = 4

LEAST_THROUGHPUT = 0.8  # Of bare onnxruntime's.
MOST_SWITCHING = 1.5  # Times the cost of the same batches, size by size.
LIGHT_GRAPH = 10_000_000  # Bytes. With a smaller model, Python sets the pace and not the device.

_BATCHES = 8  # Of each size, in a turn.
_LEAST_TURNS = 3


class CheckOptions(BaseModel):
    """Test a bundle on this machine's GPU. The exit status is 3 when a test fails."""

    model: BundlePath = Field(
        default_factory=lambda: Path(os.environ.get("DEMUR_MODEL") or "mnist"),
        validate_default=True,
        description="the bundle: a folder, or a shipped name (default: DEMUR_MODEL, or mnist)",
    )
    device: Device = Field("cuda", description="cpu runs the same tests with no GPU")
    images: Path | None = Field(
        None, description="a folder of your images to test on (default: synthetic ones)"
    )
    seconds: float = Field(10, gt=0, le=3600, description="spent on each of the two timings")


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["ok", "note", "FAIL"]
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:<5}{self.name:<13}{self.detail}"


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur check", CheckOptions, check, argv)


def check(options: CheckOptions) -> None:
    failed = False
    for finding in _findings(options):
        print(finding, flush=True)
        failed |= finding.verdict == "FAIL"
    if failed:
        sys.exit(SOME_FAILED)


def _findings(options: CheckOptions) -> Iterator[Finding]:
    bundle = read_bundle(options.model)
    pixels = trial_pixels(bundle, options.images)
    predictor = Predictor(bundle, device=options.device, always_pad=True)
    yield Finding(
        "Start",
        "ok",
        f"{predictor.id} on {predictor.device} with onnxruntime {ort.__version__}; "
        f"the probes agree in batches of {', '.join(map(str, predictor.plans))}",
    )
    yield placement(predictor)
    yield cuda_graphs(predictor)
    yield agreement(predictor, Predictor(bundle, device="cpu"), pixels)
    yield alternation(predictor, pixels)
    yield switching(predictor, pixels, options.seconds)
    yield throughput(predictor, bundle.graph, pixels, options.seconds)


def trial_pixels(bundle: Bundle, folder: Path | None) -> Pixels:
    """The folder's first images, or else blends of the bundle's probes, no two alike."""
    if folder:
        return _read(folder, bundle.manifest.decode)
    probes = bundle.probes.pixels
    shares = np.random.default_rng(0).dirichlet(np.ones(len(probes)), COUNT)
    return np.stack([np.tensordot(row, probes, axes=1).astype(np.uint8) for row in shares])


def _read(folder: Path, rule: DecodeRule) -> Pixels:
    images: list[Pixels] = []
    for path in (path for path, error in walk([folder]) if not error):
        with suppress(InputError):
            images.append(pixels_of(path, rule))
        if len(images) == COUNT:
            break
    if len(images) < 2:
        raise InputError("missing_image", f"--images: {folder} is no folder of two or more images.")
    return np.stack(images)


def placement(predictor: Predictor) -> Finding:
    cpu_nodes = Counter[str]()
    for plan in predictor.plans.values():
        cpu_nodes |= plan.cpu_nodes
    if cpu_nodes:
        return Finding("Placement", "FAIL", f"on the CPU: {listed(cpu_nodes)}")
    return Finding("Placement", "ok", f"every node is on {predictor.device}")


def cuda_graphs(predictor: Predictor) -> Finding:
    for size, plan in predictor.plans.items():
        if plan.no_cuda_graph:
            return Finding("CUDA graphs", "note", f"none from size {size} on. {plan.no_cuda_graph}")
    return Finding("CUDA graphs", "ok", "every batch size is replayed")


def agreement(predictor: Predictor, cpu: Predictor, pixels: Pixels) -> Finding:
    actual, expected = predictor.run(pixels), cpu.run(pixels)
    gap = distance(actual, expected.probabilities, expected.ood_score)
    pairs = zip(predictor.policy.decide(actual), cpu.policy.decide(expected), strict=True)
    changed = sum((a.index, a.reasons) != (b.index, b.reasons) for a, b in pairs)
    detail = f"from the CPU; {changed} of {len(pixels)} decisions differ"
    return _within_tolerance("Agreement", gap, detail)


def alternation(predictor: Predictor, pixels: Pixels) -> Finding:
    """Every batch size twice, in a random order and from several threads."""
    random, expected = np.random.default_rng(0), predictor.run(pixels)
    largest = predictor.manifest.max_batch
    sizes = random.permutation(np.arange(2 * largest) % largest + 1)

    def gap(rows: Integers) -> float:
        actual = predictor.run(pixels[rows])
        return distance(actual, expected.probabilities[rows], expected.ood_score[rows])

    with ThreadPoolExecutor(_THREADS) as pool:
        worst = max(pool.map(gap, [random.integers(len(pixels), size=size) for size in sizes]))
    detail = f"between batches of 1 to {largest}, sent from {_THREADS} threads"
    return _within_tolerance("Batch sizes", worst, detail)


def _within_tolerance(name: str, gap: float, detail: str) -> Finding:
    verdict: Literal["ok", "FAIL"] = "ok" if gap <= TOLERANCE else "FAIL"
    return Finding(name, verdict, f"a gap of {gap:.1e} (limit {TOLERANCE}) {detail}")


def switching(predictor: Predictor, pixels: Pixels, seconds: float) -> Finding:
    batches = [_batch(pixels, size) for size in predictor.plans] * _BATCHES
    grouped, alternating = _median_seconds(
        lambda: [predictor.run(batch) for batch in sorted(batches, key=len)],
        lambda: [predictor.run(batch) for batch in batches],
        seconds=seconds,
    )
    ratio = alternating / grouped
    detail = f"alternating sizes take {ratio:.2f} times as long (limit {MOST_SWITCHING})"
    return Finding("Switching", "ok" if ratio <= MOST_SWITCHING else "FAIL", detail)


def throughput(predictor: Predictor, graph: bytes, pixels: Pixels, seconds: float) -> Finding:
    """Single images through the batcher to their decisions, against full batches in a loop."""
    bare = open_session(graph, predictor.device, available_cores(), tensor_cores=True)
    batch = _batch(pixels, predictor.manifest.max_batch)
    ours, theirs = _median_seconds(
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
    if (predictor.device, predictor.manifest.precision) == ("cuda", "fp32"):
        remark = (
            "that has TF32, which Demur leaves off. For Tensor Cores, fit with --precision fp16"
        )
        return Finding("Throughput", "note", f"{detail}; {remark}")
    if len(graph) < LIGHT_GRAPH:
        return Finding("Throughput", "note", f"{detail}; the target is for heavier models")
    return Finding("Throughput", "FAIL", detail)


async def _through_batcher(predictor: Predictor, images: list[Pixels]) -> None:
    batcher = Batcher(Metrics().traffic)
    running = asyncio.create_task(batcher.run())
    try:
        await asyncio.gather(
            *(batcher.submit(batcher.enter(Job(predictor)), image) for image in images)
        )
    finally:
        running.cancel()


def _median_seconds(*workloads: Callable[[], object], seconds: float) -> list[float]:
    """The median seconds of each. The median also discards a first turn that was cold."""
    turns: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(turns) < _LEAST_TURNS or time.perf_counter() < end:
        turns.append([_timed(workload) for workload in workloads])
    return [median(times) for times in zip(*turns, strict=True)]


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _batch(pixels: Pixels, size: int) -> Pixels:
    return pixels[np.arange(size) % len(pixels)]
