"""Class folders, on their own or under train, val and test."""

import os
from pathlib import Path

from service.core.names import is_clutter, may_be_image
from training.data.files import Entry, Part, class_name, part_named
from training.data.samples import NO_LABEL
from training.errors import DataError
from training.progress import warn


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
    loose = [path for path in parent.iterdir() if path.is_file() and may_be_image(path.name)]
    return [Entry(path, NO_LABEL, part) for path in sorted(loose)] + [
        Entry(path, class_name(folder.name), part)
        for folder in _folders(parent)
        for path in _files_below(folder)
    ]


def _folders(parent: Path) -> list[Path]:
    try:
        with os.scandir(parent) as found:
            return sorted(Path(f.path) for f in found if f.is_dir() and not is_clutter(f.name))
    except OSError as error:
        raise DataError(f"Cannot list {parent}: {error.strerror}.") from error


def _files_below(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        files += [Path(parent, name) for name in sorted(names) if may_be_image(name)]
    return files
