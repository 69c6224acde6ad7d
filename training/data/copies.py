"""Finds copies of a picture that were saved again at another size or quality."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from service.core.arrays import Pixels

SKETCH_SIDE = 16
MAX_DIFFERENCE = 3  # The RMS difference of two copies' sketches, in grey levels.
MAX_COPIES = 8  # More look-alikes than this are a fixed camera's frames, and not copies.


def link_copies(sketches: Pixels, labels: Sequence[str]) -> list[int]:
    """For each of N sketches (N, side²), the position of its first copy, or else its own."""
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
    return [
        min(linked.subset(one)) if linked.subset_size(one) <= MAX_COPIES else one
        for one in range(len(sketches))
    ]
