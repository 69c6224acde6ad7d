"""The Python interface: `load` answers images, `create_app` serves them, `fit` writes a bundle."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from re import Pattern
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, get_args

import numpy as np

from demur.bundle.folder import locate, read_bundle
from demur.cli import import_part
from demur.errors import DemurError, InferenceError, InputError, SettingError
from demur.images.decoding import DecodeRule, ImageLike, Interpolation, is_one_image, pixels_of
from demur.images.files import as_text, printable
from demur.inference.answers import Answer
from demur.inference.devices import DeviceChoice
from demur.inference.predictor import Predictor, predict_each
from demur.options import from_keywords
from demur.promises.rates import Rates
from demur.tensors import Pixels, Precision

AnyPath: TypeAlias = str | PathLike[str]

if TYPE_CHECKING:
    from fastapi import FastAPI
    from torch import nn
    from torch.utils.data import Dataset

Pairs: TypeAlias = "Dataset[Any] | Iterable[tuple[Any, Any]]"


# The flags that are also keywords, for type checkers. Their checks are the flags' own.
class RateKeywords(TypedDict, total=False):
    ood_rate: float | None
    max_error: float | None
    max_defer: float | None
    max_miss: Mapping[str, float] | None
    max_escape: Mapping[str, float] | None
    accept_only: str | Sequence[str] | None
    coverage: float | None
    class_coverage: float | None


class AppKeywords(RateKeywords, total=False):
    models: AnyPath | None
    record: AnyPath | None
    device: DeviceChoice
    api_key: str | None
    cors_origins: Sequence[str] | None
    max_sources: int
    capture: AnyPath | None
    audit_rate: float
    max_capture_bytes: int
    evict_unlabelled: bool
    review_key: str | None
    review_database: str | None
    max_body_bytes: int
    max_pixels: int
    max_images: int
    batch_size: int | None
    threads: int | None
    max_json_depth: int
    max_held_bytes: int
    max_decode_bytes: int
    max_wait: float
    deadline: float
    upload_timeout: float


class FitKeywords(RateKeywords, total=False):
    classes: Sequence[str] | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    size: int | Sequence[int] | None
    crop: float | None
    whole_frame: bool
    good: str | None
    region: Sequence[int] | None
    interpolation: Interpolation | None
    new_last_layer: bool
    features: str | None
    scores: str | None
    channel_order: Literal["rgb", "bgr"] | None
    bit_depth: int | None
    dry_run: bool
    unseen: bool
    review_database: str | None
    heads: int | Literal["auto"]
    recipe: Literal["default", "thesis"]
    no_corrupted_copies: bool
    thumbnails: bool
    precision: Literal["auto", Precision]
    corrupted_images: int | None
    image_root: AnyPath | None
    exclude: str | Sequence[str] | None
    encoding: str | None
    path_column: str | None
    label_column: str | None
    split_column: str | None
    group_column: str | None
    group_pattern: str | Pattern[str] | None
    device: DeviceChoice
    seed: int
    cache: AnyPath | None


def refuse_unknown(function: str, keywords: Mapping[str, object], known: Any) -> None:
    """As Python would, if they were written out in the signature."""
    if unknown := [name for name in keywords if name not in known.__annotations__]:
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")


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
        return self._predictor.certificate.caveats

    def predict(
        self,
        image: ImageLike,
        *,
        top_k: int | None = None,
        members: bool = False,
        explain: bool = False,
    ) -> Answer:
        """Answer one image, as `POST /predict` would.

        Args:
            image: A path, a file's bytes, a PIL image or an array, of any size and not normalised.
            top_k: Keep only so many of the `probabilities`.
            members: Add each member's probabilities.
            explain: Add an `explanation`. It runs the model a second time.

        Raises:
            InputError: The image is unusable. Its `code` says how.
            InferenceError: The model failed on it.
        """
        _check_top_k(top_k)
        pixels = _one_image(image, self._predictor.manifest.decode)
        [prediction] = self._predictor.predict(pixels[np.newaxis])
        answer = Answer.of(prediction, self._predictor, top_k, members)
        if explain:
            answer.explanation = self._predictor.explainer.explain(
                pixels, answer.ood, answer.defer, image
            )
        return answer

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


def create_app(model: AnyPath | None = None, **settings: Unpack[AppKeywords]) -> "FastAPI":
    """The routes of `demur serve`, to mount in another app or to run under any ASGI server.

        app.mount("/vision", demur.create_app("models/mine", ood_rate=0.02))

    The model is checked and warm when this returns. The app needs no lifespan, sets up no logging
    and no signal handlers, and keeps its metrics in a registry of its own.

    Args:
        model: A bundle's folder, or the name of a shipped one. For several, give `models=FOLDER`.
        **settings: The flags of `demur serve`, with underscores. As there, what is left out
            comes from the variable `DEMUR_<FLAG>`, or else takes its default.

    Raises:
        DemurError: As `load` does, or because the `capture` folder cannot be written.
    """
    from demur.service.api.app import mounted_app, standalone_settings  # `load` needs no HTTP.

    refuse_unknown("create_app", settings, AppKeywords)
    named = {} if model is None else {"model": model}
    return mounted_app(standalone_settings({**named, **settings}))


def fit(
    network: "nn.Module",
    data: "AnyPath | Pairs",
    *,
    out: AnyPath,
    validation: "Pairs | None" = None,
    test: "Pairs | None" = None,
    **options: Unpack[FitKeywords],
) -> Path:
    """Write a bundle for a trained classifier, and return its folder. It needs `demur[train]`.

    The fit works on a copy: the network keeps its weights, mode, device and precision. With
    one class, or with `good`, it is an inspection, and the network must be a model of timm's.

    Args:
        network: Takes normalised (N, channels, height, width) images and gives logits.
        data: What `--data` takes, or a data set of (image, label) pairs. An image is a PIL image
            or an array, not normalised. A label is a class's index or its name.
        out: The bundle's folder.
        validation: Pairs that the network was not trained on. The promises rest on them.
        test: More such pairs, for the figures that the fit prints.
        **options: The flags of `demur fit`, with underscores. Give the `mean`, `std` and `size`
            that the network was trained with.

    Raises:
        DataError: The images or their labels are unusable.
        BackboneError: The network does not run, or does not fit the data.
        ExportError: It cannot be turned into ONNX that computes the same.
        DemurError: Any other mistake, such as a rate that cannot be certified.
    """
    refuse_unknown("fit", options, FitKeywords)
    held_out = {"validation": validation, "test": test}
    parts = {"train": data} | {name: part for name, part in held_out.items() if part is not None}
    folder: Path = import_part("training.in_memory").fit_in_memory(
        network, parts, Path(out), options
    )
    return folder
