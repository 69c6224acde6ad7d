"""Trains a network from scratch, resumably: SGD with a warm-up and a cosine decay."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from service.core.arrays import Integers, Pixels
from training.backbones.preprocessing import Preprocessing
from training.cache import Cache
from training.errors import BackboneError
from training.hardware import torch_device
from training.progress import say, track

BATCH = 128
CHECKPOINT_SECONDS = 30


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    shift: int  # Each image moves by up to this many pixels.
    flip: bool
    seed: int


def train_network(
    network: nn.Module,
    load_pixels: Callable[[], Pixels],
    labels: Integers,
    preprocessing: Preprocessing,
    schedule: Schedule,
    cache: Cache,
    checkpoint: str,
) -> None:
    """Each step depends only on the seed and its number, so a resumed run ends the same."""
    device = torch_device()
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
        optimiser.param_groups[0]["lr"] = schedule.learning_rate * _pace(step / steps)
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


def _pace(done: float) -> float:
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
