"""Reads whatever `--data` names, and finds the classes and splits in a tree of folders."""

import os
from collections import Counter
from pathlib import Path

from demur.service.core.errors import DataError
from demur.service.core.files import files_below, list_folder
from demur.training.cache import Cache
from demur.training.data.arrays import read_npz, read_published
from demur.training.data.files import Entry, Part, class_name, part_named, read_files
from demur.training.data.samples import NO_LABEL, Dataset
from demur.training.data.tables import list_table
from demur.training.options import PUBLIC_DATASETS, DataOptions
from demur.training.progress import say, warn


def load_dataset(options: DataOptions, cache: Cache) -> Dataset:
    return check_dataset(read_dataset(options, cache, keep_loose=False))


def check_dataset(dataset: Dataset) -> Dataset:
    """Refuses classes that no fit could use, and lists the others."""
    _check_classes(dataset)
    counts = Counter(sample.label for sample in dataset.samples)
    listed = ", ".join(f"{name!r} ({counts[name]:,})" for name in dataset.classes[:12])
    say(f"{len(counts):,} classes: {listed}{', …' if len(counts) > 12 else '.'}")
    return dataset


def read_dataset(options: DataOptions, cache: Cache, keep_loose: bool) -> Dataset:
    """Images that came with no label have `NO_LABEL`. Loose ones lie beside class folders."""
    path = Path(options.data).expanduser()
    is_table = path.is_file() and path.suffix.lower() not in (".npz", ".npy")
    if not is_table and (options.image_root or options.label_column or options.group_column):
        raise DataError("--image-root, --label-column and --group-column need a CSV as --data.")
    if is_table:
        entries = list_table(path, options.image_root, options.label_column, options.group_column)
        return read_files(path.stem, entries, options.group_pattern, cache)
    if path.is_dir():
        entries = list_folders(path) if keep_loose else _without_loose(list_folders(path))
        return read_files(path.resolve().name, entries, options.group_pattern, cache)
    if options.group_pattern and (path.exists() or options.data.lower() in PUBLIC_DATASETS):
        raise DataError(f"--group-pattern needs file names, and {options.data} has none.")
    if path.is_file():
        return read_npz(path)
    if options.data.lower() in PUBLIC_DATASETS:
        return read_published(options.data.lower(), cache.folder / "datasets")
    raise DataError(
        f"There is no {options.data}. --data takes class folders, a CSV, a .npz, or one of "
        f"{', '.join(PUBLIC_DATASETS)}."
    )


def _without_loose(entries: list[Entry]) -> list[Entry]:
    loose = [entry.path for entry in entries if entry.label == NO_LABEL]
    if len(loose) in (0, len(entries)):
        return entries
    warn(f"ignoring {len(loose):,} file(s) that are in no class folder, such as {loose[0]}.")
    return [entry for entry in entries if entry.label != NO_LABEL]


def _check_classes(dataset: Dataset) -> None:
    classes = dataset.classes
    if NO_LABEL in classes:
        raise DataError(
            f"{dataset.name} has images with no labels: no class folders, or no `y` in a .npz. Lay "
            "it out as CLASS/IMAGE or train/CLASS/IMAGE, or give a CSV of paths and labels."
        )
    if len(classes) < 2:
        raise DataError(f"{dataset.name} has one class only, {classes}. A classifier needs two.")
    spellings: dict[str, str] = {}
    for name in classes:
        # Single letters may well differ by case alone.
        if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{dataset.name} has both the classes {other!r} and {name!r}. Give one class one "
                "spelling, or two classes names that differ by more than case."
            )
    if dataset.train and (absent := set(classes) - {sample.label for sample in dataset.train}):
        warn(f"train has no image of {sorted(absent)[:10]}. Classes are matched by name.")


def list_folders(root: Path) -> list[Entry]:
    """Files outside any class folder have `NO_LABEL`."""
    folders = _folders(root)
    parts = {folder: part for folder in folders if (part := part_named(folder.name))}
    if any(_folders(folder) for folder in parts):
        if others := [folder.name for folder in folders if folder not in parts]:
            warn(f"ignoring the folders beside train, val and test: {others}.")
        entries = [entry for folder, part in parts.items() for entry in _classes(folder, part)]
    elif len(folders) == 1 and _folders(folders[0]):  # An archive's own top folder.
        return list_folders(folders[0])
    elif not folders or len(folders) == len(parts) > 1:
        entries = [Entry(path, NO_LABEL) for path in _files_below(root)]
    else:
        entries = _classes(root, "train")
        inner = {tuple(each.name for each in _folders(folder)) for folder in folders}
        if len(inner) == 1 and len(names := inner.pop()) > 1:
            warn(
                f"every folder in {root} holds {list(names[:5])}. If those are the classes, name "
                "the outer folders train, val and test."
            )
    if not entries:
        raise DataError(f"{root} holds no image files.")
    return entries


def _classes(parent: Path, part: Part) -> list[Entry]:
    loose, _ = _listing(parent)
    return [Entry(parent / name, NO_LABEL, part) for name in loose] + [
        Entry(path, class_name(folder.name), part)
        for folder in _folders(parent)
        for path in _files_below(folder)
    ]


def _folders(parent: Path) -> list[Path]:
    return [parent / name for name in _listing(parent)[1] if not _leads_back(parent / name)]


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and folder.resolve() in _above(folder)


def _above(folder: Path) -> frozenset[Path]:
    """A link to one of these would bring in the images of the other classes and splits."""
    return frozenset(parent.resolve() for parent in Path(os.path.abspath(folder)).parents)  # noqa: PTH100


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    try:
        return list_folder(folder)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from error


def _files_below(folder: Path) -> list[Path]:
    """A folder that cannot be read is among them, and is then listed as skipped."""
    return [path for path, _ in files_below(folder, _above(folder))]
