"""Answers any number of images in order, holding one batch of them at a time."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from service.core.arrays import Pixels
from service.core.decisions import Prediction
from service.core.errors import InferenceError, InputError
from service.core.images import DecodeRule
from service.core.inputs import ImageLike, is_encoded, pixels_of
from service.core.predictor import Predictor
from service.core.quotas import available_cores

Outcome = Prediction | InputError | InferenceError

_MAX_THREADS = 8  # Each may hold a whole photo.


def predict_each(
    predictor: Predictor, images: Iterable[ImageLike | InputError]
) -> Generator[Outcome, None, None]:
    """A bad image gets its error in its place, and an error that is given keeps its place."""
    rule, size = predictor.manifest.decode, predictor.manifest.max_batch
    pool = ThreadPoolExecutor(min(available_cores(), _MAX_THREADS), "demur-decode")

    def start(image: ImageLike | InputError) -> Future[Pixels | InputError] | Pixels | InputError:
        """What can change is read at once: a camera or a reader may reuse it for the next image."""
        if isinstance(image, bytearray | memoryview):
            image = bytes(image)
        return pool.submit(_decode, image, rule) if is_encoded(image) else _decode(image, rule)

    started = map(start, images)
    try:
        while batch := list(islice(started, size)):
            decoded = [each.result() if isinstance(each, Future) else each for each in batch]
            good = _predict(predictor, [each for each in decoded if isinstance(each, np.ndarray)])
            yield from (each if isinstance(each, InputError) else next(good) for each in decoded)
    finally:
        pool.shutdown(cancel_futures=True)


def _decode(image: ImageLike | InputError, rule: DecodeRule) -> Pixels | InputError:
    if isinstance(image, InputError):
        return image
    try:
        return pixels_of(image, rule)
    except InputError as error:
        return InputError(error.code, str(error))  # Its traceback would keep the file in memory.


def _predict(predictor: Predictor, images: list[Pixels]) -> Iterator[Prediction | InferenceError]:
    """When the model fails on a batch, it is asked again, so that the culprit fails alone."""
    try:
        yield from predictor.predict(np.stack(images))
    except InferenceError as error:
        if len(images) == 1:
            yield InferenceError(str(error))
        else:
            yield from (next(_predict(predictor, [image])) for image in images)
