"""Turns a bundle into a worker's model, and says in the log what it promises."""

import logging

from service.core.bundle import Bundle
from service.core.devices import suited
from service.core.errors import BundleError, DemurError
from service.core.predictor import Predictor
from service.core.quotas import available_cores
from service.settings import Settings

logger = logging.getLogger(__name__)


def load(bundle: Bundle, settings: Settings, replacing: Predictor | None = None) -> Predictor:
    """Checked and warm. Any failure is a `DemurError`, so that none can end a serving worker."""
    threads = max(1, available_cores() // (settings.workers or 1))
    device = suited(settings.device, bundle.manifest.precision)
    if device == "auto" and replacing and replacing.device == "cuda":
        device = "cuda"  # A GPU with no room for both models must fail the reload, not lose it.
    try:
        return Predictor(bundle, settings, device, threads, lanes=threads)
    except DemurError:
        raise
    except Exception as error:
        raise BundleError(f"{settings.model} cannot be served: {error!r}.") from error


def announce(predictor: Predictor) -> None:
    logger.info("Serving %r on %s", predictor.id, predictor.device)
    for sentence in predictor.promises.shortfalls():
        logger.warning("%s", sentence)
