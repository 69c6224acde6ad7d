"""Chooses how many workers to run, from the model's cost and the container's limits.

With a light model most of the time goes on Python, which needs a process for each core. A heavy one
spends it in onnxruntime, where threads do as well, and share the weights and the queue.
"""

import time
from pathlib import Path

from service.core.bundle import Bundle
from service.core.devices import DeviceChoice, available_cores, has_cuda_driver, suited
from service.core.engine import Engine
from service.runtime.batcher import LIGHT_SECONDS

MOST_WORKERS = 8
BYTES_FOR_A_WORKER = 2**30

_LARGEST_LIGHT_GRAPH = 16 * 2**20
_TIMINGS = 5


def choose_workers(
    bundle: Bundle, device: DeviceChoice, limit_file: Path = Path("/sys/fs/cgroup/memory.max")
) -> int:
    most = min(available_cores(), MOST_WORKERS, _workers_that_fit(limit_file))
    on_cuda = suited(device, bundle.manifest.precision) != "cpu" and has_cuda_driver()
    if most == 1 or on_cuda or len(bundle.graph) > _LARGEST_LIGHT_GRAPH:
        return 1
    return most if _seconds_for_an_image(bundle) <= LIGHT_SECONDS else 1


def _workers_that_fit(limit_file: Path) -> int:
    try:
        return max(1, int(limit_file.read_text()) // BYTES_FOR_A_WORKER)
    except (OSError, ValueError):  # No control group, or a limit of "max".
        return MOST_WORKERS


def _seconds_for_an_image(bundle: Bundle) -> float:
    """In CPU time on one core, so that a busy machine chooses as an idle one would."""
    engine = Engine(bundle.graph, "cpu", max_batch=1, threads=1)

    def once() -> float:
        started = time.thread_time()
        engine.run(bundle.calibration.probes.pixels[:1])
        return time.thread_time() - started

    return min(once() for _ in range(_TIMINGS))
