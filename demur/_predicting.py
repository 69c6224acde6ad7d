"""A bundle that answers images inside the caller's process."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Literal, Unpack, get_args

import numpy as np

from demur._keywords import AnyPath, DeviceChoice, RateKeywords, refuse_unknown
from service.core.answers import Answer
from service.core.arrays import Pixels
from service.core.bulk import predict_each
from service.core.bundle import read_bundle
from service.core.errors import DemurError, InferenceError, InputError, SettingError
from service.core.images import DecodeRule
from service.core.inputs import ImageLike, is_one_image, pixels_of
from service.core.keywords import from_keywords
from service.core.names import as_text, printable
from service.core.predictor import Predictor
from service.core.rates import Rates
from service.core.shipped import locate


class Model:
    """A bundle on a device, with its thresholds. `load` makes one, and threads may share it."""

    def __init__(self, _predictor: Predictor) -> None:
        self._predictor = _predictor

    def __repr__(self) -> str:
        return f"<demur.Model {self.id} on {self.device}>"

    @property
    def id(self) -> str:
        """The name, and a hash of the graph and the thresholds: each answer's `model`."""
        return self._predictor.id

    @property
    def classes(self) -> list[str]:
        """The labels, in the order of `index`."""
        return list(self._predictor.manifest.classes)

    @property
    def device(self) -> Literal["cuda", "cpu"]:
        """Where the model runs."""
        return self._predictor.device

    @property
    def caveats(self) -> list[str]:
        """A sentence for each promise that is not certified, and for whatever weakens them all."""
        return [*self._predictor.promises.shortfalls(), *self._predictor.manifest.caveats]

    def predict(
        self, image: ImageLike, *, top_k: int | None = None, members: bool = False
    ) -> Answer:
        """Answer one image, as `POST /predict` would.

        Args:
            image: A path, a file's bytes, a PIL image or an array, of any size and not normalised.
            top_k: Keep only so many of the `probabilities`.
            members: Add each member's probabilities.

        Raises:
            InputError: The image is unusable. Its `code` says how.
            InferenceError: The model failed on it.
        """
        _check_top_k(top_k)
        pixels = _one_image(image, self._predictor.manifest.decode)
        [prediction] = self._predictor.predict(pixels[np.newaxis])
        return Answer.of(prediction, self._predictor, top_k, members)

    def predict_many(
        self, images: Iterable[ImageLike], *, top_k: int | None = None, members: bool = False
    ) -> Iterator[Answer | InputError | InferenceError]:
        """Answer images in order, in batches, taking from `images` only as answers are taken.

        A bad image raises nothing: its error comes in its place.
        """
        _check_top_k(top_k)
        if is_one_image(images):
            raise TypeError("predict_many() takes several images. For one, call predict().")
        predictor = self._predictor
        return (
            each if isinstance(each, DemurError) else Answer.of(each, predictor, top_k, members)
            for each in predict_each(predictor, images)
        )


def load(model: AnyPath, *, device: DeviceChoice = "auto", **rates: Unpack[RateKeywords]) -> Model:
    """Read a bundle, check it, and warm it up. It needs no torch.

    Args:
        model: A bundle's folder, or the name of a shipped one, such as "mnist".
        device: "auto" takes CUDA when it works; "cuda" fails without it.
        **rates: Promises other than the bundle's own, such as `ood_rate=0.02`.

    Raises:
        BundleError: The folder is no bundle, or is damaged.
        DeviceError: The device cannot run the model.
        PromiseError: A rate cannot be certified.
        SettingError: A value is out of range.
    """
    refuse_unknown("load", rates, RateKeywords)
    if device not in get_args(DeviceChoice):
        raise SettingError(f"`device` cannot be {device!r}: it is one of {get_args(DeviceChoice)}.")
    return Model(Predictor(read_bundle(locate(Path(model))), from_keywords(Rates, rates), device))


def _one_image(image: ImageLike, rule: DecodeRule) -> Pixels:
    try:
        return pixels_of(image, rule)
    except InputError as error:
        if isinstance(image, str | PathLike):
            path = printable(as_text(image))[-200:]  # It may be a whole file in base64.
            raise InputError(error.code, f"{path}: {error}") from None
        if isinstance(image, list | tuple):
            raise InputError(error.code, f"{error} For several, call predict_many().") from None
        raise


def _check_top_k(top_k: int | None) -> None:
    if top_k is not None and top_k < 1:
        raise SettingError(f"`top_k` cannot be {top_k!r}: it is at least 1.")
