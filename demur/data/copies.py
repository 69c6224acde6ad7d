"""Finds the files that show one picture: resized or recompressed copies, and repeated shots."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from demur.images.decoding import DecodeRule, frame_size, pixels_of
from demur.tensors import Floats, Pixels

SKETCH_SIDE = 16
MAX_DIFFERENCE = 3  # The RMS difference of two copies' sketches, in grey levels.
MAX_COPIES = 8  # More look-alikes than this are a fixed camera's frames, and not copies.

DETAIL_SIDE = 128
SHARED_DETAIL = 0.15  # Other pieces of one fabric reach 0.1, and a copy at half size 0.4.


def link_copies(
    sketches: Pixels, labels: Sequence[str], paths: Sequence[Path], bit_depth: int
) -> list[int]:
    """For each of N files, the position of its first copy, or else its own.

    `sketches` (N, side²) find the candidates. Under a fixed camera different parts have the same
    sketch, so their fine detail has to agree too.
    """
    linked = DisjointSet(range(len(paths)))
    for alike in _look_alikes(sketches, labels):
        details = {one: _detail(paths[one], bit_depth) for one in alike}
        for (one, first), (other, second) in combinations(details.items(), 2):
            if first is None or second is None or _correlation(first, second) >= SHARED_DETAIL:
                linked.merge(one, other)
    return [min(linked.subset(one)) for one in range(len(paths))]


def _look_alikes(sketches: Pixels, labels: Sequence[str]) -> list[set[int]]:
    quarter = SKETCH_SIDE // 4
    coarse = sketches.reshape(-1, 4, quarter, 4, quarter).mean(axis=(2, 4)).reshape(-1, 16)
    _, neighbours = KDTree(coarse).query(
        coarse, MAX_COPIES + 1, p=np.inf, distance_upper_bound=MAX_DIFFERENCE
    )
    linked = DisjointSet(range(len(sketches)))
    for one, rank in np.argwhere(np.asarray(neighbours) < len(sketches)).tolist():
        other = int(np.asarray(neighbours)[one, rank])
        if other != one and labels[one] == labels[other]:
            difference = sketches[one].astype(np.float32) - sketches[other]
            if np.mean(difference**2) <= MAX_DIFFERENCE**2:
                linked.merge(one, other)
    return [each for each in linked.subsets() if 1 < len(each) <= MAX_COPIES]


def _detail(path: Path, bit_depth: int) -> Floats | None:
    """None for an image that is too small to show any."""
    if min(frame_size(path)) < DETAIL_SIDE:
        return None
    rule = DecodeRule(width=DETAIL_SIDE, height=DETAIL_SIDE, channels=1, bit_depth=bit_depth)
    grey, window = pixels_of(path, rule)[..., 0], np.hanning(DETAIL_SIDE)
    return np.asarray((grey - grey.mean()) * np.outer(window, window))


def _correlation(one: Floats, other: Floats) -> float:
    """The peak of their phase correlation: 1 for the same detail, even if it has moved a little."""
    cross = np.fft.rfft2(one) * np.fft.rfft2(other).conj()
    return float(np.fft.irfft2(np.exp(1j * np.angle(cross))).max())
