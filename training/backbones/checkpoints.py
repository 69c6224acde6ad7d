"""Loads `--weights`, however the training script wrapped them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from training.errors import BackboneError

State = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")


def with_weights(build: Callable[[int], nn.Module], classes: int, path: Path) -> nn.Module:
    """`build(classes)`, or with as many classes as the checkpoint has, holding its weights."""
    network = build(classes)
    expected = network.state_dict()
    state = _without_prefix(_read(path), set(expected))
    resized = {
        len(state[name])
        for name, tensor in expected.items()
        if name in state and tensor.shape[:1] == (classes,) != state[name].shape[:1] != ()
    }
    if len(resized) == 1:
        network = build(resized.pop())
    _load(network, state, path)
    return network


def _read(path: Path) -> State:
    if not path.is_file():
        raise BackboneError(f"--weights: there is no file {path}.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling raises almost anything.
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a pickled {culprit[1]}" if culprit else "it is not a file of tensors"
        raise BackboneError(
            f"Cannot load {path}: {cause}. Save the weights alone, with "
            "torch.save(model.state_dict(), FILE) or as .safetensors."
        ) from error
    while isinstance(content, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if wrapper is None:
            return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        content = content[wrapper]
    raise BackboneError(f"{path} holds a {type(content).__name__}, and not a state dict.")


def _without_prefix(state: State, names: set[str]) -> State:
    """Drops what DataParallel, torch.compile or Lightning put before every name."""
    prefixes = Counter(
        key[:start]
        for key in state
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in names
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _load(network: nn.Module, state: State, path: Path) -> None:
    try:
        missing, unexpected = network.load_state_dict(state, strict=False)
    except RuntimeError as error:
        problem = str(error).splitlines()[1].strip()
        raise BackboneError(f"{path} does not fit this architecture: {problem}") from error
    if missing or unexpected:
        raise BackboneError(
            f"{path} does not fit this architecture: it lacks {len(missing)} tensors "
            f"{missing[:3]} and has {len(unexpected)} others {unexpected[:3]}."
        )
