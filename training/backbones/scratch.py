"""Backbones that Demur trains itself, resumably: `lenet5` and `wrn-D-K`."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.data.cache import Cache, fingerprint
from demur.data.samples import Dataset, Sample, chunks, labels_of, load_pixels
from demur.errors import BackboneError
from demur.images.decoding import DecodeRule
from demur.inference.devices import DeviceChoice
from demur.tensors import Integers, Pixels
from demur.terminal import say, track
from demur.training.backbones.backbone import (
    Backbone,
    data_channels,
    data_statistics,
    export_network,
    overridden,
    torch_device,
)
from demur.training.graph.surgery import Preprocessing, expose
from demur.training.options import FitOptions

_WRN = re.compile(r"wrn-(\d+)-(\d+)")

BATCH = 128
CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    shift: int  # Each image moves by up to this many pixels.
    flip: bool
    seed: int


def is_own_architecture(spec: str) -> bool:
    return spec == "lenet5" or bool(_WRN.fullmatch(spec))


def trains_from_scratch(options: FitOptions) -> bool:
    return is_own_architecture(options.backbone) and options.weights is None


def own_rule(options: FitOptions, dataset: Dataset) -> DecodeRule:
    height, width = options.input_size or ((28, 28) if options.backbone == "lenet5" else (32, 32))
    if min(height, width) < 16:
        raise BackboneError(f"{options.backbone} needs a --size of at least 16.")
    channels = data_channels(dataset.samples, dataset.bit_depth)
    return overridden(DecodeRule(width=width, height=height, channels=channels), options, dataset)


def own_preprocessing(
    options: FitOptions, dataset: Dataset, train: Sequence[Sample]
) -> Preprocessing:
    rule = own_rule(options, replace(dataset, train=list(train), validation=[], test=[]))
    mean, std = data_statistics(train, rule)
    return Preprocessing(rule, options.mean or mean, options.std or std)


def build_network(spec: str, rule: DecodeRule, classes: int) -> nn.Module:
    if not (match := _WRN.fullmatch(spec)):
        return LeNet5(rule.shape, classes)
    depth, widening = map(int, match.groups())
    if depth < 10 or depth % 6 != 4 or widening < 1:
        raise BackboneError(
            f"There is no {spec}: the depth is 10, 16, 22, 28, … and the width at least 1."
        )
    return WideResNet(depth, widening, rule.channels, classes)


def train_backbone(
    options: FitOptions, dataset: Dataset, train: Sequence[Sample], cache: Cache
) -> Backbone:
    preprocessing = own_preprocessing(options, dataset, train)
    rule, classes = preprocessing.rule, dataset.classes
    labels = labels_of(train, classes)
    schedule = _schedule(
        options,
        len(train),
        flip=rule.channels == 3 and dataset.name != "svhn" and not options.no_flip,
    )
    torch.manual_seed(options.seed)
    network = build_network(options.backbone, rule, len(classes))
    recipe = repr((network, preprocessing, schedule, BATCH))
    key = fingerprint([recipe, labels.tobytes(), *(sample.digest for sample in train)])
    load = partial(_on_disk, train, rule, cache)
    train_network(
        network, load, labels, preprocessing, schedule, cache, f"{key}.safetensors", options.device
    )
    classifier = export_network(network, preprocessing, train, cache)
    graph = expose(classifier.graph, preprocessing, options.features)
    return Backbone(
        graph,
        preprocessing,
        classes,
        classifier.weights,
        "trained_here",
        asked_device=options.device,
    )


def _schedule(options: FitOptions, images: int, flip: bool) -> Schedule:
    if options.backbone == "lenet5":
        enough = max(12, math.ceil(1000 / max(1, images // BATCH)))
        return Schedule(options.epochs or enough, 0.05, shift=2, flip=False, seed=options.seed)
    return Schedule(options.epochs or 200, 0.1, shift=4, flip=flip, seed=options.seed)


def _on_disk(samples: Sequence[Sample], rule: DecodeRule, cache: Cache) -> Pixels:
    """The images decoded once, into a file that vanishes with the array."""
    with TemporaryFile(dir=cache.folder) as file:
        for chunk in chunks(samples):
            file.write(load_pixels(chunk, rule).tobytes())
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=(len(samples), *rule.shape))


class LeNet5(nn.Sequential):
    """LeCun et al., 1998, with ReLU and average pooling."""

    def __init__(self, shape: tuple[int, int, int], classes: int) -> None:
        height, width, channels = shape
        positions = (((height - 4) // 2 - 4) // 2) * (((width - 4) // 2 - 4) // 2)
        super().__init__(
            nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.AvgPool2d(2),
            nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * positions, 120), nn.ReLU(),
            nn.Linear(120, 84), nn.ReLU(),
            nn.Linear(84, classes),
        )  # fmt: skip


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis, 2016. `depth` is 6n + 4, for n blocks in each of three stages."""

    def __init__(self, depth: int, widening: int, channels: int, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(channels, 16, 3, padding=1)]
        width = 16
        for stage, stage_width in enumerate((16 * widening, 32 * widening, 64 * widening)):
            for block in range((depth - 4) // 6):
                layers.append(_Block(width, stage_width, stride=2 if stage and not block else 1))
                width = stage_width
        self.body = nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU())
        self.classifier = nn.Linear(width, classes)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.body(images).mean(dim=(2, 3)))
        return logits


class _Block(nn.Module):
    """A pre-activation residual block. The convolutions have biases, as in the thesis."""

    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.BatchNorm2d(width_in), nn.ReLU(), nn.Conv2d(width_in, width, 3, stride, padding=1),
            nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1),
        )  # fmt: skip
        reshapes = stride != 1 or width_in != width
        self.shortcut = nn.Conv2d(width_in, width, 1, stride) if reshapes else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        result: Tensor = self.residual(maps) + self.shortcut(maps)
        return result


def train_network(
    network: nn.Module,
    load_pixels: Callable[[], Pixels],
    labels: Integers,
    preprocessing: Preprocessing,
    schedule: Schedule,
    cache: Cache,
    checkpoint: str,
    choice: DeviceChoice = "auto",
) -> None:
    """Each step depends only on the seed and its number, so a resumed run ends the same."""
    device = torch_device(choice)
    on_cuda = device.type == "cuda"
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.SGD(
        network.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4
    )
    scaler = torch.GradScaler(device.type, enabled=on_cuda)
    steps = schedule.epochs * max(1, len(labels) // BATCH)
    first = _resume(network, optimiser, cache.read(checkpoint))
    if first == steps:
        say("Found the trained backbone in the cache.")
        return
    if first:
        say(f"Resuming the backbone's training at step {first:,} of {steps:,}.")
    pixels = load_pixels()
    saved_at = time.monotonic()
    for step in track(range(first, steps), "Training the backbone"):
        rows = _rows_of_step(step, len(labels), schedule.seed)
        augmented = augment(pixels[rows], schedule, np.random.default_rng([schedule.seed, 1, step]))
        images = torch.from_numpy(preprocessing.normalise(augmented)).to(device)
        optimiser.param_groups[0]["lr"] = schedule.learning_rate * _learning_rate_factor(
            step / steps
        )
        with torch.autocast(device.type, torch.float16, enabled=on_cuda):
            logits = network(images.contiguous(memory_format=torch.channels_last))
            loss = functional.cross_entropy(logits, torch.from_numpy(labels[rows]).to(device))
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(network.parameters(), 5)
        scaler.step(optimiser)
        scaler.update()
        if step + 1 == steps or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            if not loss.isfinite():
                raise BackboneError("The backbone's training diverged. Check --mean and --std.")
            cache.write(checkpoint, _snapshot(network, optimiser, step + 1))
            saved_at = time.monotonic()


def augment(pixels: Pixels, schedule: Schedule, random: np.random.Generator) -> Pixels:
    """Random shifts and flips of (N, height, width, channels), repeating the edges."""
    count, height, width, _ = pixels.shape
    down, right = random.integers(-schedule.shift, schedule.shift + 1, (2, count, 1))
    rows = (np.arange(height) + down).clip(0, height - 1)
    columns = (np.arange(width) + right).clip(0, width - 1)
    if schedule.flip:
        columns = np.where(random.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    return np.asarray(pixels[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None]])


def _rows_of_step(step: int, count: int, seed: int) -> Integers:
    epoch, batch = divmod(step, max(1, count // BATCH))
    order = np.random.default_rng([seed, 0, epoch]).permutation(count)
    return order[batch * BATCH : (batch + 1) * BATCH]


def _learning_rate_factor(done: float) -> float:
    """The share of the top learning rate, when a share `done` of the steps is behind."""
    return min(1.0, 0.1 + done / 0.03) * (1 + math.cos(math.pi * done)) / 2


def _snapshot(network: nn.Module, optimiser: torch.optim.SGD, step: int) -> bytes:
    tensors = {f"network.{name}": tensor for name, tensor in network.state_dict().items()}
    for name, parameter in network.named_parameters():
        if (momentum := optimiser.state[parameter].get("momentum_buffer")) is not None:
            tensors[f"momentum.{name}"] = momentum
    tensors["step"] = torch.tensor(step)
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})


def _resume(network: nn.Module, optimiser: torch.optim.SGD, snapshot: bytes | None) -> int:
    """Restore a snapshot, and return the number of steps that it has behind it."""
    if snapshot is None:
        return 0
    tensors: dict[str, Tensor] = safetensors.torch.load(snapshot)
    network.load_state_dict({name: tensors[f"network.{name}"] for name in network.state_dict()})
    for name, parameter in network.named_parameters():
        if (momentum := tensors.get(f"momentum.{name}")) is not None:
            optimiser.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(
                momentum
            )
    return int(tensors["step"])
