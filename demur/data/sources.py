"""Reads whatever `--data` names, and refuses a data set that no fit could use."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from demur.data.arrays import read_npz, read_published
from demur.data.cache import Cache
from demur.data.captures import is_capture_folder
from demur.data.files import Entry, part_named, read_files
from demur.data.folders import is_excluded, list_folders, report_excluded
from demur.data.inspection import for_inspection, with_good_class
from demur.data.options import PUBLIC_DATASETS, DataOptions
from demur.data.reviewed import read_reviewed, refuse_another_models, refuse_several_models
from demur.data.samples import Dataset, natural_order
from demur.data.tables import list_table
from demur.errors import DataError, InputError
from demur.images.bit_depth import FULL_DEPTH
from demur.images.files import check_plain_file
from demur.promises.evidence import NO_LABEL, SKIPPED_LABEL
from demur.terminal import say, warn


def load_dataset(options: DataOptions, cache: Cache) -> Dataset:
    """For a fit."""
    return check_dataset(_read(options, cache, keep_loose=False), options)


def check_dataset(dataset: Dataset, options: DataOptions) -> Dataset:
    """Refuses classes that no fit could use, and lists the others."""
    if options.stated_bit_depth() is None:
        _check_range(dataset, strictly=True)
    dataset = _without_conflicts(with_good_class(dataset, options.stated_good()))
    # A folder named `foreign` is a class like any other, unless a reviewer sorted captures into it.
    aside = {
        s
        for s in dataset.samples
        if s.label == SKIPPED_LABEL or (s.time and s.label and not s.has_class())
    }
    unclassed = [s for s in dataset.samples if s in aside]
    dataset = dataset.mapped(lambda part: [each for each in part if each not in aside])
    dataset = replace(dataset, unclassed=unclassed)
    check_classes(dataset)
    if not dataset.good:
        _check_parts(dataset)
    list_classes(dataset)
    return dataset


def list_classes(dataset: Dataset) -> None:
    counts = Counter(sample.label for sample in dataset.samples)
    listed = ", ".join(f"{name!r} ({counts[name]:,})" for name in dataset.classes[:12])
    subject = f"{len(counts):,} classes"
    if dataset.good:
        subject = f"An inspection, in which {dataset.good!r} is good and all else a defect"
    say(f"{subject}: {listed}{', …' if len(counts) > 12 else '.'}")


def read_dataset(options: DataOptions) -> Dataset:
    """For a bundle. Images that came with no label, as beside class folders, have `NO_LABEL`."""
    dataset = _read(options, options.open_cache(), keep_loose=True)
    _check_range(dataset, strictly=False)
    good = options.stated_good()
    return _without_conflicts(for_inspection(dataset, good) if good else dataset)


def _without_conflicts(dataset: Dataset) -> Dataset:
    """An image with two labels is one whose class nobody can tell."""
    labels = defaultdict(set)
    for sample in (each for each in dataset.samples if each.label not in (NO_LABEL, SKIPPED_LABEL)):
        labels[sample.digest].add(sample.label)
    if not (torn := {digest for digest, given in labels.items() if len(given) > 1}):
        return dataset
    first = [dataset.name_of(each) for each in dataset.samples if each.digest == min(torn)]
    warn(
        f"{len(torn):,} image(s) appear under more than one label, and are treated as skipped "
        f"until that is put right. One is {first[:3]}, as {sorted(labels[min(torn)])}."
    )
    return dataset.mapped(
        lambda part: [replace(s, label=SKIPPED_LABEL) if s.digest in torn else s for s in part]
    )


def _read(options: DataOptions, cache: Cache, keep_loose: bool) -> Dataset:
    path, bit_depth = Path(options.data).expanduser(), options.stated_bit_depth() or FULL_DEPTH
    captures = next(filter(is_capture_folder, (path, path.resolve().parent)), None)
    if captures and (model := options.bundle_in_use()):
        refuse_another_models(captures, model)
    if captures == path:
        return read_reviewed(path, options, cache)
    if path.is_dir():
        refuse_several_models(path)
        entries = list_folders(path, options)
        entries = entries if keep_loose else _without_loose(entries)
        dataset = read_files(path.resolve().name, entries, options.group_pattern, cache, bit_depth)
        below = Path(os.path.commonpath([each.path for each in entries])).parts[len(path.parts) :]
        names = (name for name in (*below, dataset.name) if name not in dataset.classes)
        return replace(dataset, named_as=next(filter(None, map(part_named, names)), None))
    if not path.exists() and options.data.lower() not in PUBLIC_DATASETS:
        raise DataError(
            f"There is no {options.data}. --data takes class folders, a table, a .npz, or one of "
            f"{', '.join(PUBLIC_DATASETS)}."
        )
    if path.exists() and path.suffix.lower() not in (".npz", ".npy"):
        entries = _without_excluded(list_table(path, options), path, options)
        return read_files(path.stem, entries, options.group_pattern, cache, bit_depth)
    options.refuse_table_flags()
    options.refuse_file_flags()
    if not path.exists():
        return read_published(options.data.lower(), cache.folder / "datasets")
    try:
        check_plain_file(path, limited=False)
    except InputError as error:
        raise DataError(f"{path}: {error}") from error
    return read_npz(path, bit_depth)


def _without_excluded(entries: list[Entry], table: Path, options: DataOptions) -> list[Entry]:
    if not (globs := options.exclude):
        return entries
    root = options.image_root or table.parent
    kept = [entry for entry in entries if not is_excluded(entry.path, root, globs)]
    report_excluded(len(entries) - len(kept), globs)
    return kept


def _without_loose(entries: list[Entry]) -> list[Entry]:
    loose = [entry.path for entry in entries if entry.label == NO_LABEL]
    if len(loose) in (0, len(entries)):
        return entries
    if len({entry.label for entry in entries} - {None}) == 2 and 2 * len(loose) >= len(entries):
        raise DataError(
            f"{len(loose):,} files, such as {loose[0]}, lie beside one class folder. Give them a "
            "class folder of their own, such as good, or leave them out with --exclude."
        )
    warn(f"ignoring {len(loose):,} file(s) that are in no class folder, such as {loose[0]}.")
    return [entry for entry in entries if entry.label != NO_LABEL]


def check_classes(dataset: Dataset) -> None:
    classes = dataset.classes
    if NO_LABEL in classes:
        raise DataError(
            f"{dataset.name} has images with no labels: no class folders, or no `y` in a .npz. Lay "
            "it out as CLASS/IMAGE or train/CLASS/IMAGE, or give a CSV of paths and labels."
        )
    if len(classes) < 2 and not dataset.good:
        raise DataError(
            f"{dataset.name} has one class only, {classes}. A classifier needs two, and an "
            "inspection needs --good."
        )
    spellings: dict[str, str] = {}
    lookalikes: dict[str, str] = {}
    for name in classes:
        # Single letters may well differ by case alone.
        if len(name) > 1 and (other := spellings.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{dataset.name} has both the classes {other!r} and {name!r}. Give one class one "
                "spelling, or two classes names that differ by more than case."
            )
        other = lookalikes.setdefault(_loose_spelling(name), name)
        if other.casefold() != name.casefold():
            warn(f"{other!r} and {name!r} are read as two classes. If they are one, rename either.")


def _loose_spelling(name: str) -> str:
    """Without what people vary by accident. A sign may matter, as in `A-` and `turn_-90`."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    plain = re.sub(r"""^["'“](.+)["'”]$""", r"\1", plain)
    plain = re.sub(r"(?<=\w)[.,;:]$", "", plain)
    return re.sub(r"(?<=[^\W\d_])[\s_-](?=[^\W_])", "", plain)


def _check_parts(dataset: Dataset) -> None:
    """A folder such as `val/images` is no class, though it lies where one would."""
    trained = {sample.label for sample in dataset.train}
    for part, samples in (("val", dataset.validation), ("test", dataset.test)):
        labels = {sample.label for sample in samples}
        if trained and labels and trained.isdisjoint(labels):
            raise DataError(
                f"In {dataset.name}, {part} has the classes {natural_order(labels)[:5]} and train "
                f"has {natural_order(trained)[:5]}: none in common. Sort {part} into the same "
                "class folders, give a CSV of paths and labels, or leave it out with --exclude."
            )
    if trained and (absent := set(dataset.classes) - trained):
        warn(f"train has no image of {sorted(absent)[:10]}. Classes are matched by name.")


def _check_range(dataset: Dataset, strictly: bool) -> None:
    """Cameras and microscopes often fill only the low bits, which look black beside the rest."""
    highest = dataset.highest_value
    if highest is None or dataset.bit_depth < FULL_DEPTH or highest.bit_length() > 14:
        return
    bits = next(bits for bits in (8, 10, 12, 14) if highest < 2**bits)
    problem = (
        f"16-bit images of {dataset.name} have no value above {highest:,}, so of 256 grey levels "
        f"they get {highest // 256 + 1}. Fit with --bit-depth {bits} if that is their range, or "
        "with --bit-depth 16 if they are just dark."
    )
    if strictly and bits <= 12:
        raise DataError(f"The {problem}")
    warn(f"the {problem}")
