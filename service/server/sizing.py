"""How many workers a model gets on this machine."""

import logging
import math
import sys
import time

from demur.bundle.folder import Bundle
from demur.inference.devices import available_cores, can_use_cuda, device_for, memory_limit
from demur.inference.engine import Engine
from demur.service.settings import Settings

MOST_WORKERS = 8

_IDLE_BYTES = 256 * 2**20  # Of a worker with a light model.
_BODIES_IN_PARSING = 4  # Copies of the one body that is being parsed.
_LARGEST_TIMED_GRAPH = 16 * 2**20
_PYTHON_SECONDS = 0.0006  # For each request, outside the model.
_TIMINGS = 5

logger = logging.getLogger(__name__)


def choose_workers(bundle: Bundle, settings: Settings) -> int:
    workers = settings.workers or _suited_to(bundle, settings)
    if workers > 1 and sys.platform == "win32":
        logger.warning("Workers cannot share a socket on Windows. Starting 1, and not %d.", workers)
        return 1
    return workers


def _suited_to(bundle: Bundle, settings: Settings) -> int:
    """As few as leave Python, which runs on one core in each, idle for half of the time.

    The rest of the time goes on onnxruntime, where threads do as well as processes. They share
    their weights and their queue, and can all work on a lone image.
    """
    cores = available_cores()
    most = min(cores, MOST_WORKERS, _workers_that_fit(settings))
    if settings.threads:
        return max(1, min(most, cores // settings.threads))
    on_cuda = device_for(settings.device, bundle.manifest.precision) != "cpu" and can_use_cuda()
    if most == 1 or on_cuda or sum(map(len, bundle.graph_pieces())) > _LARGEST_TIMED_GRAPH:
        return 1
    in_python = _PYTHON_SECONDS / (_PYTHON_SECONDS + _seconds_for_an_image(bundle))
    needed = min(most, math.ceil(2 * cores * in_python))
    return next((count for count in range(needed, most + 1) if cores % count == 0), needed)


def _workers_that_fit(settings: Settings) -> int:
    """Even if all of them reach their limits at once."""
    parsing = _BODIES_IN_PARSING * settings.max_body_bytes
    worst = _IDLE_BYTES + settings.max_held_bytes + settings.max_decode_bytes + parsing
    limit = memory_limit()
    return max(1, limit // worst) if limit else MOST_WORKERS


def _seconds_for_an_image(bundle: Bundle) -> float:
    """In CPU time on one core, so that a busy machine chooses as an idle one would."""
    engine = Engine(bundle.split or bundle.graph, "cpu", max_batch=1, threads=1)

    def once() -> float:
        started = time.thread_time()
        engine.run(bundle.probes.pixels[:1])
        return time.thread_time() - started

    return min(once() for _ in range(_TIMINGS))
