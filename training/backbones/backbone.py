"""A frozen classifier in the one form that the rest of a fit knows, and its cached features."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal, Self, TypeVar

import numpy as np
import onnx
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from demur.data.cache import Cache, fingerprint
from demur.data.files import thumbnail_rule
from demur.data.samples import Dataset, Sample, chunks, labels_of, load_pixels, spread
from demur.errors import BackboneError, ExportError
from demur.images.decoding import DecodeRule, identify
from demur.inference.devices import DeviceChoice, available_cores, device_for
from demur.inference.engine import Engine
from demur.tensors import Floats, Pixels, Precision
from demur.terminal import say, track
from demur.training.graph.export import MAX_BATCH, check_classifier, to_onnx
from demur.training.graph.surgery import TAPS, Preprocessing
from demur.training.options import ChannelOrder, FitOptions
from demur.training.splits import Exposure

Processor = Callable[[Image.Image], Any]  # Gives an array of (channels, height, width).

Item = TypeVar("Item")
Result = TypeVar("Result")

_UNREMARKED = 64  # So many images need no progress bar.
_MAX_THREADS = 32  # Each holds a photograph, and the activations of a batch.

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Classifier:
    """A model as ONNX, with its own input and output."""

    graph: onnx.ModelProto
    weights: dict[str, bytes]  # Files for the bundle, by name.
    max_batch: int = MAX_BATCH

    @property
    def output(self) -> str:
        return self.graph.graph.output[0].name


@dataclass(frozen=True)
class Backbone:
    graph: onnx.ModelProto  # `pixels` → `features`, `logits`, `early`
    preprocessing: Preprocessing
    classes: list[str]
    weights: dict[str, bytes]
    exposure: Exposure
    max_batch: int = MAX_BATCH
    needs_last_layer: bool = False  # Its own logits are not about `classes`.
    precision: Precision = "fp32"
    penultimate: int | None = None  # So many features come before those of its stages, if any do.
    asked_device: DeviceChoice = "auto"
    added_classes: tuple[str, ...] = ()  # By updates.

    @property
    def device(self) -> DeviceChoice:
        """Where the service would run it."""
        return device_for(self.asked_device, self.precision)

    def engine(self, graph: bytes, max_batch: int, threads: int | None = None) -> Engine:
        """For its own graph, or one that holds it."""
        return Engine(graph, self.device, max_batch, threads, precision=self.precision)

    @property
    def fitting_batch(self) -> int:
        """Large images gain little from large batches, and their activations cost memory."""
        rule = self.preprocessing.rule
        return max(1, min(self.max_batch, 210_000 // (rule.width * rule.height)))


def export_network(
    network: nn.Module,
    preprocessing: Preprocessing,
    samples: Sequence[Sample],
    cache: Cache,
    scores: str | None = None,
) -> Classifier:
    wrapped = ScoresOutput(network.cpu().float()).eval()
    weights = weights_file(network.state_dict())
    pixels = load_pixels(spread(samples, 4), preprocessing.rule)
    images = torch.from_numpy(preprocessing.normalise(pixels))
    wrapped.choose(images, scores, len({sample.label for sample in samples}))
    expected = _run(wrapped, images)
    files = {"backbone.safetensors": weights}
    name = (
        fingerprint([weights, repr((network, wrapped.key, images.shape[1:])), torch.__version__])
        + ".onnx"
    )
    if cached := cache.read(name):
        with suppress(ExportError):  # The code behind the same weights may have changed.
            graph = onnx.load_from_string(cached)
            check_classifier(graph, images.numpy(), expected.numpy(), largest=3)
            return Classifier(graph, files)
    say("Exporting the backbone…")
    graph = to_onnx(wrapped, {"images": images}, ["logits"])
    check_classifier(graph, images.numpy(), expected.numpy(), MAX_BATCH)
    cache.write(name, graph.SerializeToString())
    return Classifier(graph, files)


def weights_file(state: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: state[name].contiguous().clone() for name in state})


@torch.no_grad()
def _run(network: nn.Module, images: Tensor) -> Any:
    try:
        return network(images)
    except Exception as error:  # The user's code.
        raise BackboneError(
            f"The model fails on a batch of shape {tuple(images.shape)}: {error}. Is --size right?"
        ) from error


@dataclass(frozen=True)
class Pretrained:
    model: nn.Module | onnx.ModelProto
    rule: DecodeRule
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    namings: list[list[str]] = field(default_factory=list)  # Its classes, in each known spelling.
    is_encoder: bool = False  # Its output is features, and it has no classes.
    channel_order: ChannelOrder | None = None
    processor: Processor | None = None  # Its library's own, from which the above was measured.


class ScoresOutput(nn.Module):
    """Many networks return their logits inside a tuple or a dictionary."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.key: str | None = None

    def forward(self, images: Tensor) -> Tensor:
        outputs = _by_name(self.network(images))
        return outputs[self.key or ("logits" if "logits" in outputs else next(iter(outputs)))]

    def choose(self, images: Tensor, chosen: str | None, classes: int) -> None:
        outputs = _by_name(_run(self.network, images))
        scores = [name for name, value in outputs.items() if value.is_floating_point()]
        if not scores or chosen not in (None, *scores):
            raise BackboneError(
                f"The model returns {list(outputs)}, and has no class scores "
                + (f"under --scores {chosen}." if chosen else "among them: they are floats.")
            )
        fitting = [name for name in scores if outputs[name].shape[1:] == (classes,)]
        self.key = chosen or ("logits" if "logits" in scores else (fitting or scores)[0])
        if len(scores) > 1 and self.key not in (chosen, "logits"):
            say(f"Of the model's outputs {scores}, taking {self.key}. --scores names another.")


def _by_name(output: Any) -> dict[str, Tensor]:
    """The members of a tuple go by their positions."""
    output = output._asdict() if hasattr(output, "_asdict") else output
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, tuple | list) else [output]))
    return {str(name): value for name, value in output.items() if isinstance(value, Tensor)}


def logit_distance(logits: Tensor, reference: Tensor) -> float:
    """(N, K) twice → their difference, as a share of the reference's spread over the classes."""
    if reference.shape[1] > 1:
        logits, reference = (each - each.mean(dim=1, keepdim=True) for each in (logits, reference))
    return float((logits - reference).norm() / reference.norm().clamp(min=1e-12))


@dataclass(frozen=True)
class Features:
    """What the backbone makes of N labelled images."""

    features: Tensor  # (N, l): the input of its last layer, then any statistics of its stages.
    logits: Tensor  # (N, K)
    early: Tensor  # (N, E): channel means and RMS of its first layers.
    labels: Tensor  # (N,)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(*(tensor[rows] for tensor in vars(self).values()))

    @property
    def taps(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.features, self.logits, self.early

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


class FeatureExtractor:
    """Features come from onnxruntime, so all that is fitted on them sees the served numbers."""

    def __init__(self, backbone: Backbone, cache: Cache) -> None:
        graph = backbone.graph.SerializeToString()
        self._rule = backbone.preprocessing.rule
        self._classes = backbone.classes
        self._cache = cache
        self._engine = backbone.engine(graph, backbone.fitting_batch, threads=1)
        blank = self._engine.run(np.zeros((1, *self._rule.shape), np.uint8))
        self._widths = [blank[name].shape[1] for name in TAPS]
        self._table = "features-" + fingerprint([graph, repr(self._rule), self._engine.device])

    def __call__(self, samples: Sequence[Sample], kind: str = "") -> Features:
        """`kind` says how the images were altered, for the progress bar."""
        rows = np.empty((len(samples), sum(self._widths)), np.float32)
        with self._cache.table(self._table) as table:
            missing = []
            for position, sample in enumerate(samples):
                if (cached := table.get(sample.digest)) is None:
                    missing.append(position)
                else:
                    rows[position] = np.frombuffer(cached, np.float32)
            batches = chunks(missing, self._engine.max_batch)
            done = on_each_core(self._run, ([samples[i] for i in batch] for batch in batches))
            if len(missing) > _UNREMARKED:
                description = f"Features of {len(missing):,} {kind} images".replace("  ", " ")
                done = iter(track(done, description, len(batches)))
            for batch, values in zip(batches, done, strict=True):
                rows[batch] = values
                table.update({samples[i].digest: rows[i].tobytes() for i in batch})
        if not np.isfinite(rows).all():
            raise BackboneError(
                "The backbone gives NaN or infinity on these images. Check its weights, --mean "
                "and --std."
            )
        features, logits, early = torch.from_numpy(rows).split(self._widths, dim=1)
        labels = torch.from_numpy(labels_of(samples, self._classes))
        return Features(features, logits, early, labels)

    def taps(self, pixels: Pixels) -> list[Tensor]:
        """Of images that are made on the spot. They are cached under their pixels."""
        label = self._classes[0]
        samples = [_Input(each, label, sha256(each).digest(), frozenset()) for each in pixels]
        return list(self(samples).taps)

    def _run(self, batch: Sequence[Sample]) -> Floats:
        outputs = self._engine.run(np.stack([each.pixels(self._rule) for each in batch]))
        return np.hstack([outputs[name] for name in TAPS])


def on_each_core(run: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """A core that decodes and runs images of its own never waits for another."""
    pool = ThreadPoolExecutor(min(available_cores(), _MAX_THREADS))
    try:
        yield from pool.map(run, items)
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, slots=True, eq=False)
class _Input(Sample):
    """The model's input itself, which is not cropped again."""

    def pixels(self, rule: DecodeRule) -> Pixels:
        return np.asarray(self.source)


@dataclass(frozen=True)
class Copies:
    """Altered images, row by row beside their originals."""

    originals: Features
    altered: Features

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.originals[rows], self.altered[rows])


def torch_device(choice: DeviceChoice) -> torch.device:
    return torch.device("cuda" if choice != "cpu" and _torch_runs_on_cuda() else "cpu")


@functools.cache
def _torch_runs_on_cuda() -> bool:
    """torch may be a build for the CPU, or see a GPU that it has no kernels for, as a V100."""
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(2, device="cuda").sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        say(f"torch cannot use the GPU, and trains on the CPU: {cause}")
        return False
    return True


def overridden(rule: DecodeRule, options: FitOptions, dataset: Dataset) -> DecodeRule:
    height, width = options.input_size or (rule.height, rule.width)
    return DecodeRule(
        width=width,
        height=height,
        channels=rule.channels,
        crop=None if options.whole_frame else options.crop or rule.crop,
        squash=rule.squash and not (options.crop or options.whole_frame),
        interpolation=options.interpolation or rule.interpolation,
        background=_data_background(dataset.samples, dataset.bit_depth),
        bit_depth=dataset.bit_depth,
    )


def data_size(samples: Sequence[Sample]) -> tuple[int, int]:
    """The height and width that all images share, if they are small enough to be a model's."""
    sizes = {image_size(sample) for sample in spread(samples, 50)}
    if len(sizes) > 1 or max(*next(iter(sizes))) > 600:
        raise BackboneError(
            "The model does not state its input size, and the images do not show it. Give --size."
        )
    return sizes.pop()


def data_channels(samples: Sequence[Sample], bit_depth: int) -> Literal[1, 3]:
    thumbnails = load_pixels(spread(samples, 200), thumbnail_rule(bit_depth))
    return 1 if np.ptp(thumbnails, axis=3).max() <= 2 else 3


def _data_background(samples: Sequence[Sample], bit_depth: int) -> Literal["white", "black"]:
    """Black for data such as MNIST, whose corners are black; otherwise white."""
    corners = load_pixels(spread(samples, 50), thumbnail_rule(bit_depth))[:, ::31, ::31]
    return "black" if np.median(corners) < 16 else "white"


def data_statistics(samples: Sequence[Sample], rule: DecodeRule) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation."""
    count = max(50, 2_000_000 // (rule.width * rule.height))
    values = load_pixels(spread(samples, count), rule).reshape(-1, rule.channels) / 255
    return values.mean(axis=0).round(4).tolist(), values.std(axis=0).clip(0.01).round(4).tolist()


def image_size(sample: Sample) -> tuple[int, int]:
    """Height and width."""
    if isinstance(sample.source, np.ndarray):
        return sample.source.shape[0], sample.source.shape[1]
    with identify(sample.source.read_bytes()) as image:
        return image.height, image.width
