"""How many workers a model gets on this machine."""

import logging
import sys
import time

from demur.service.core.bundle import Bundle
from demur.service.core.devices import available_cores, can_use_cuda, device_for, memory_limit
from demur.service.core.engine import Engine
from demur.service.runtime.admission import LIGHT_SECONDS
from demur.service.settings import Settings

MOST_WORKERS = 8

_IDLE_BYTES = 256 * 2**20  # Of a worker with a light model.
_BODIES_IN_PARSING = 4  # Copies of the one body that is being parsed.
_LARGEST_LIGHT_GRAPH = 16 * 2**20
_TIMINGS = 5

logger = logging.getLogger("service.server.supervisor")


def choose_workers(bundle: Bundle, settings: Settings) -> int:
    workers = settings.workers or _suited_to(bundle, settings)
    if workers > 1 and sys.platform == "win32":
        logger.warning("Workers cannot share a socket on Windows. Starting 1, and not %d.", workers)
        return 1
    return workers


def _suited_to(bundle: Bundle, settings: Settings) -> int:
    """With a light model most of the time goes on Python, which needs a process for each core.

    A heavy one spends it in onnxruntime, where threads do as well, and share weights and queue.
    """
    most = min(available_cores(), MOST_WORKERS, _workers_that_fit(settings))
    on_cuda = device_for(settings.device, bundle.manifest.precision) != "cpu" and can_use_cuda()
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
