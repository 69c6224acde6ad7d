"""A fit from objects that a program holds, which it gets back as they were."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from service.core.bundle import check_destination
from service.core.keywords import from_keywords
from training.backbones.classes import read_classes
from training.backbones.specs import describe_network
from training.cache import Cache, default_folder
from training.data.files import Part
from training.data.live import own_classes, read_live
from training.data.sources import check_dataset, load_dataset
from training.errors import BackboneError, DataError
from training.fit import fit
from training.options import FitOptions


def fit_live(
    network: object, parts: Mapping[Part, object], out: Path, keywords: Mapping[str, object]
) -> Path:
    """`parts` has `train`, which is a data set or what `--data` takes, and perhaps others."""
    network, train = _private_copy(network), parts["train"]
    path = os.fspath(train) if isinstance(train, str | os.PathLike) else None
    if any(isinstance(data, str | os.PathLike) for data in parts.values()) and len(parts) > 1:
        raise DataError(
            "A path cannot be combined with `validation` or `test`. Give data sets only, or one "
            "path that holds train, val and test."
        )
    named = {
        "backbone": f"{type(network).__name__} from Python",
        "data": path or type(train).__name__,
    }
    options = from_keywords(FitOptions, {**_as_flags(keywords), **named, "out": out})
    check_destination(out)
    cache = Cache(options.cache or default_folder())

    with _torch_state_kept(options.seed):
        own = next(filter(None, map(own_classes, parts.values())), None)
        if path is not None:
            dataset = load_dataset(options, cache)
        else:
            names = read_classes(options.classes) if options.classes else own
            dataset = check_dataset(read_live(parts, names, options, cache))
        pretrained = describe_network(network, options, dataset.samples)
        return fit(options, dataset, replace(pretrained, namings=[own] if own else []))


def _as_flags(keywords: Mapping[str, object]) -> dict[str, object]:
    """Where a flag takes a list, Python may give one number, a tuple, an array or a tensor."""
    listed = {
        name: np.ravel(np.asarray(value)).tolist()
        for name, value in keywords.items()
        if name in ("mean", "std", "size", "classes") and value is not None
    }
    return {**keywords, **listed}


def _private_copy(network: object) -> nn.Module:
    """The export moves a network to the CPU, to float32 and to evaluation mode."""
    if not isinstance(network, nn.Module):
        raise BackboneError(
            f"The network is a {type(network).__name__}, not a torch.nn.Module. For a file or a "
            "published model, use `demur fit --backbone`."
        )
    inner: nn.Module = getattr(network, "_orig_mod", network)  # From under `torch.compile`.
    if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _private_copy(inner.module)
    # A tensor that a forward pass left on a module, as weight_norm's, refuses to be copied.
    left = [value for module in inner.modules() for value in vars(module).values()]
    detached = {id(t): t.detach().clone() for t in left if isinstance(t, torch.Tensor)}
    try:
        return copy.deepcopy(inner, detached)
    except Exception as error:  # The user's code.
        raise BackboneError(
            f"Demur works on a copy of the network, and copy.deepcopy fails on it: {error}"
        ) from error


@contextmanager
def _torch_state_kept(seed: int) -> Iterator[None]:
    """A fit seeds torch, limits its threads and needs gradients, whatever the caller had set."""
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    devices = range(torch.cuda.device_count())
    try:
        with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
            torch.manual_seed(seed)  # For a data set with random transforms.
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = deterministic
