"""Whether a device holds the whole graph, and gives the right answers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np

from service.core.arrays import Integers, Pixels
from service.core.fixed_batches import listed
from service.core.predictor import TOLERANCE, Predictor, distance

_THREADS = 4


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["ok", "note", "FAIL"]
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:<5}{self.name:<13}{self.detail}"


def placement(predictor: Predictor) -> Finding:
    strays = Counter[str]()
    for plan in predictor.plans.values():
        strays |= plan.strays
    if strays:
        return Finding("Placement", "FAIL", f"on the CPU: {listed(strays)}")
    return Finding("Placement", "ok", f"every node is on {predictor.device}")


def cuda_graphs(predictor: Predictor) -> Finding:
    for size, plan in predictor.plans.items():
        if plan.no_cuda_graph:
            return Finding("CUDA graphs", "note", f"none from size {size} on. {plan.no_cuda_graph}")
    return Finding("CUDA graphs", "ok", "every batch size is replayed")


def agreement(predictor: Predictor, cpu: Predictor, pixels: Pixels) -> Finding:
    actual, expected = predictor.run(pixels), cpu.run(pixels)
    gap = distance(actual, expected.probabilities, expected.ood_score)
    changed = 0
    for row in range(len(pixels)):
        here, there = predictor.policy.decide(actual, row), cpu.policy.decide(expected, row)
        changed += (here.index, here.reasons) != (there.index, there.reasons)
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
