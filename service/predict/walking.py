"""Finds the files to answer, one folder's names at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from service.core.errors import InputError
from service.core.names import is_clutter, may_be_image

Found = tuple[Path, InputError | None]


def walk(paths: Iterable[Path], skipped: Path | None) -> Iterator[Found]:
    """A file that is named is always tried. The search enters no folder that is `skipped`."""
    barred = frozenset([skipped.resolve()] if skipped else [])
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 (pathlib's raises when it may not look)
            yield path, None
            continue
        below = _search(path, barred)
        yield next(below, (path, InputError("missing_image", "The folder holds no image files.")))
        yield from below


def _search(folder: Path, barred: frozenset[Path]) -> Iterator[Found]:
    """In the order of the names, files first. Links are followed, but never in a circle."""
    barred |= {folder.resolve()}
    files, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if os.path.isdir(entry):  # noqa: PTH112
                    folders.append(entry.name)
                elif may_be_image(entry.name) and _is_safe_to_open(entry):
                    files.append(entry.name)
    except OSError as error:
        yield folder, InputError("unreadable_file", f"The folder cannot be read: {error.strerror}.")
        return
    files.sort()
    yield from ((folder / name, None) for name in files)
    for name in sorted(folders):
        if not is_clutter(name) and (folder / name).resolve() not in barred:
            yield from _search(folder / name, barred)


def _is_safe_to_open(entry: os.DirEntry[str]) -> bool:
    """A named pipe would wait for ever. A broken link is kept, so that it is reported."""
    return os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113
