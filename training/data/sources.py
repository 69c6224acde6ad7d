"""Reads whatever `--data` names."""

import re
from collections import Counter
from pathlib import Path

from pydantic import BaseModel, Field

from training.cache import Cache
from training.data.arrays import read_npz
from training.data.files import Entry, read_files
from training.data.folders import list_folders
from training.data.published import NAMES, read_published
from training.data.samples import NO_LABEL, Dataset
from training.data.tables import list_table
from training.errors import DataError
from training.progress import say, warn


class DataOptions(BaseModel):
    data: str = Field(
        "mnist",
        description=f"class folders, a CSV of paths and labels, a .npz, or {', '.join(NAMES)}",
    )
    image_root: Path | None = Field(
        None, description="where a CSV's relative paths start (default: its own folder)"
    )
    label_column: str | None = Field(None, description="the CSV's column of labels")
    group_column: str | None = Field(
        None, description="the CSV's column that is equal for shots of one object (default: group)"
    )
    group_pattern: re.Pattern[str] | None = Field(
        None,
        description="a regular expression whose match in a file's name, or its first bracket, "
        "is equal for shots of one object",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="the same seed gives the same bundle")
    cache: Path | None = Field(
        None, description="for features, checkpoints and downloads (default: ~/.cache/demur)"
    )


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
    if options.group_pattern and (path.exists() or options.data.lower() in NAMES):
        raise DataError(f"--group-pattern needs file names, and {options.data} has none.")
    if path.is_file():
        return read_npz(path)
    if options.data.lower() in NAMES:
        return read_published(options.data.lower(), cache.folder / "datasets")
    raise DataError(
        f"There is no {options.data}. --data takes class folders, a CSV, a .npz, or one of "
        f"{', '.join(NAMES)}."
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
