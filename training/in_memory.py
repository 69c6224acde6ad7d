"""`demur.fit`: a fit from a network and data sets that a program holds, and gets back unchanged."""

import copy
import mmap
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, get_args

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from demur.bundle.folder import check_destination
from demur.data.arrays import array_samples
from demur.data.cache import Cache
from demur.data.files import Entry, Part, class_name, read_files
from demur.data.folders import is_excluded
from demur.data.options import DataOptions
from demur.data.samples import Dataset, Sample
from demur.data.sources import check_dataset, load_dataset
from demur.errors import BackboneError, DataError, InputError, NormalisedError
from demur.images.bit_depth import FULL_DEPTH, highest_value
from demur.images.decoding import as_image, is_encoded, to_array
from demur.options import from_keywords
from demur.terminal import track
from demur.training.backbones.class_lists import read_classes
from demur.training.backbones.pretrained import describe_network
from demur.training.fit import fit
from demur.training.options import FitOptions

_NORMALISED = (
    " Leave Normalize out of the data set's transform, and give its numbers as `mean` and `std`."
)


def fit_in_memory(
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
    cache = options.open_cache()

    with _torch_state_kept(options.seed):
        own = next(filter(None, map(own_classes, parts.values())), None)
        if path is not None:
            dataset = load_dataset(options, cache)
        else:
            given = options.classes and read_classes(options.classes, own or [], options.encoding)
            dataset = check_dataset(read_pairs(parts, given or own, options, cache), options)
        pretrained = describe_network(network, options, dataset)
        return fit(options, dataset, replace(pretrained, namings=[own] if own else []))


def _as_flags(keywords: Mapping[str, object]) -> dict[str, object]:
    """Where a flag takes a list, Python may give one number, a tuple, an array or a tensor."""
    listed = {
        name: np.ravel(np.asarray(value)).tolist()
        for name, value in keywords.items()
        if name in ("mean", "std", "size", "region", "classes", "exclude") and value is not None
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
    # Reading a GPU's state would start CUDA, which fails beside a driver that is too old.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
            torch.manual_seed(seed)  # For a data set with random transforms.
            yield
    finally:
        if not devices:  # The caller's own seed, which CUDA takes up if it ever starts.
            torch.cuda.manual_seed_all(torch.initial_seed())
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = deterministic


def read_pairs(
    parts: Mapping[Part, Any], names: list[str] | None, options: DataOptions, cache: Cache
) -> Dataset:
    """Each part is read once. `names` are those of the labels 0, 1, …"""
    options.refuse_table_flags()
    bit_depth = options.stated_bit_depth() or FULL_DEPTH
    namings = {part: _naming(data, names) for part, data in parts.items()}
    files = {part: _files_of(data) for part, data in parts.items()}
    if all(files.values()):
        entries = [
            Entry(Path(path), _label(label, namings[part]), part)
            for part, pairs in files.items()
            for path, label in pairs
            if not is_excluded(Path(path), Path(), options.exclude or [])
        ]
        return read_files(options.data, entries, options.group_pattern, cache, bit_depth)
    options.refuse_file_flags()
    read = {p: _read_part(p, data, namings[p], bit_depth, cache) for p, data in parts.items()}
    train, validation, test = (read[part][0] if part in read else [] for part in get_args(Part))
    highest = max((value for _, values in read.values() for value in values), default=None)
    return Dataset(options.data, train, validation, test, bit_depth, highest)


def own_classes(data: object) -> list[str] | None:
    """The names of the labels 0, 1, …, where torchvision's data sets keep them."""
    while isinstance(data, Subset):
        data = data.dataset
    classes = None if getattr(data, "target_transform", None) else getattr(data, "classes", None)
    return [class_name(str(name)) for name in classes] if isinstance(classes, Iterable) else None


def _naming(data: object, names: list[str] | None) -> list[str] | None:
    """A part that lacks a class numbers the others differently, so its own list comes first."""
    own = own_classes(data)
    return own if own and set(own) & set(names or own) else names


def _files_of(data: Any) -> Sequence[tuple[str, int]]:
    """A plain ImageFolder is read from its files, as the service would read them, with no copy."""
    from torchvision.datasets import ImageFolder, folder  # Takes a second.

    if type(data) is Subset:
        files = _files_of(data.dataset)
        return [files[index] for index in data.indices] if files else []
    if type(data) is not ImageFolder or data.loader is not folder.default_loader:
        return []
    return [] if data.transform or data.target_transform else list(data.samples)


def _read_part(
    part: Part, data: Any, names: list[str] | None, bit_depth: int, cache: Cache
) -> tuple[list[Sample], list[int]]:
    """The samples, and the highest value of each 16-bit image.

    The pixels go to a file that vanishes with the samples, so that memory need not hold them.
    """
    places, labels, highest = [], [], []
    with TemporaryFile(dir=cache.folder) as file:
        for position, item in enumerate(_items(part, data)):
            try:
                image, label = _pair(item)
                pixels = to_array(as_image(image, bit_depth))
                if (value := highest_value(image)) is not None:
                    highest.append(value)
                labels.append(_label(label, names))
            except (InputError, DataError) as error:
                remedy = _NORMALISED if isinstance(error, NormalisedError) else ""
                raise DataError(f"Item {position} of the {part} data: {error}{remedy}") from None
            places.append((pixels.shape, file.tell()))
            file.write(pixels.tobytes())
        if not places:
            raise DataError(f"The {part} data is empty.")
        file.flush()
        stored = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    images = [np.ndarray(shape, np.uint8, stored, at) for shape, at in places]
    return array_samples(images, labels), highest


def _items(part: Part, data: Any) -> Iterator[Any]:
    if isinstance(data, DataLoader):
        raise DataError(f"The {part} data is a DataLoader. Give its data set: `loader.dataset`.")
    description = f"Reading the {part} data"
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if indexed and not isinstance(data, IterableDataset | Mapping):
        yield from (data[index] for index in track(range(len(data)), description))
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        yield from track(data, description)
    else:
        raise DataError(
            f"The {part} data is a {type(data).__name__}. Give a path, or a data set of "
            "(image, label) pairs."
        )


def _pair(item: object) -> tuple[object, object]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise DataError(f"It is a {type(item).__name__}, and not a pair (image, label).")
    if is_encoded(item[0]):
        raise DataError("Its image is a file. Open it with PIL, or give a CSV of paths and labels.")
    return item[0], item[1]


def _label(label: Any, names: list[str] | None) -> str:
    if isinstance(label, str):
        return class_name(label)
    try:
        index = operator.index(label)
    except TypeError:
        raise DataError(f"The label {label!r:.60} is neither a whole number nor a name.") from None
    if names is None:
        return str(index)
    if not 0 <= index < len(names):
        raise DataError(f"The label {index} is outside the {len(names)} classes.")
    return names[index]
