"""Chooses how many workers to run, from the model's cost and the container's limits.

With a light model most of the time goes on Python, which needs a process for each core. A heavy one
spends it in onnxruntime, where threads do as well, and share the weights and the queue.
"""

import time

from service.core.bundle import Bundle
from service.core.devices import has_cuda_driver, suited
from service.core.engine import Engine
from service.core.quotas import available_cores, memory_limit
from service.runtime.pace import LIGHT_SECONDS
from service.settings import Settings

MOST_WORKERS = 8

_IDLE_BYTES = 256 * 2**20  # Of a worker with a light model.
_BODIES_IN_PARSING = 4  # Copies of the one body that is being parsed.
_LARGEST_LIGHT_GRAPH = 16 * 2**20
_TIMINGS = 5


def choose_workers(bundle: Bundle, settings: Settings) -> int:
    most = min(available_cores(), MOST_WORKERS, _workers_that_fit(settings))
    on_cuda = suited(settings.device, bundle.manifest.precision) != "cpu" and has_cuda_driver()
    if most == 1 or on_cuda or len(bundle.graph) > _LARGEST_LIGHT_GRAPH:
        return 1
    return most if _seconds_for_an_image(bundle) <= LIGHT_SECONDS else 1


def _workers_that_fit(settings: Settings) -> int:
    """Even if all of them reach their limits at once."""
    parsing = _BODIES_IN_PARSING * settings.max_body_bytes
    worst = _IDLE_BYTES + settings.max_held_bytes + settings.max_decode_bytes + parsing
    limit = memory_limit()
    return max(1, limit // worst) if limit else MOST_WORKERS


def _seconds_for_an_image(bundle: Bundle) -> float:
    """In CPU time on one core, so that a busy machine chooses as an idle one would."""
    engine = Engine(bundle.graph, "cpu", max_batch=1, threads=1)

    def once() -> float:
        started = time.thread_time()
        engine.run(bundle.calibration.probes.pixels[:1])
        return time.thread_time() - started

    return min(once() for _ in range(_TIMINGS))
