"""Turns a bundle into a worker's model, and says in the log what it promises."""

import logging

from service.core.bundle import Bundle
from service.core.devices import available_cores
from service.core.errors import BundleError, DemurError
from service.core.predictor import Predictor
from service.settings import Settings

logger = logging.getLogger(__name__)


def load(bundle: Bundle, settings: Settings) -> Predictor:
    """Checked and warm. Any failure is a `DemurError`, so that none can end a serving worker."""
    threads = max(1, available_cores() // (settings.workers or 1))
    try:
        return Predictor(bundle, settings, settings.device, threads, lanes=threads)
    except DemurError:
        raise
    except Exception as error:
        raise BundleError(f"{settings.model} cannot be served: {error!r}.") from error


def announce(predictor: Predictor) -> None:
    logger.info("Serving %r on %s", predictor.id, predictor.device)
    for sentence in predictor.promises.shortfalls():
        logger.warning("%s", sentence)
