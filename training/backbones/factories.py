"""An architecture of the user's own: `package.module:factory`."""

import inspect
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from training.backbones.checkpoints import with_weights
from training.errors import BackboneError
from training.progress import warn

_CLASS_COUNTS = ("num_classes", "n_classes", "classes")


def build_from_factory(spec: str, weights: Path | None, classes: int) -> nn.Module:
    """The factory takes no argument, apart perhaps from the number of classes."""
    factory = _import(spec)
    parameters = inspect.signature(factory).parameters
    count_name = next((name for name in _CLASS_COUNTS if name in parameters), None)

    def build(count: int) -> nn.Module:
        try:
            network = factory(**{count_name: count} if count_name else {})
        except Exception as error:  # The user's code.
            raise BackboneError(f"Calling {spec} failed: {error!r}") from error
        if not isinstance(network, nn.Module):
            raise BackboneError(f"{spec} returned a {type(network).__name__}, not a torch module.")
        return network

    if weights is not None:
        return with_weights(build, classes, weights)
    warn(f"no --weights were given, so {spec} has to load its own.")
    if count_name and parameters[count_name].default is not inspect.Parameter.empty:
        count_name = None
    return build(classes)


def input_channels(network: nn.Module) -> int | None:
    return next((m.in_channels for m in network.modules() if isinstance(m, nn.Conv2d)), None)


def _import(spec: str) -> Callable[..., Any]:
    module, _, attribute = spec.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        factory: Any = reduce(getattr, attribute.split("."), import_module(module))
    except Exception as error:  # The user's code.
        raise BackboneError(
            f"Cannot import {spec}: {error}. The module is looked for in {folder} and among the "
            "installed packages; path/to/file.py:factory works too."
        ) from error
    if isinstance(factory, nn.Module):
        return lambda: factory
    if not callable(factory):
        raise BackboneError(f"{spec} is not a function or a class.")
    return factory  # type: ignore[no-any-return]
