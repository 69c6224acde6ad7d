"""Finding and reading image files: the one directory walker."""

import os
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from demur.errors import InputError, LinkLoopError

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
# Extensions are often wrong or missing, so only these are ruled out by name.
_NOTES = (
    ".txt", ".md", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".yml", ".xmp", ".aae", ".py",
    ".sqlite", ".sqlite-wal", ".sqlite-shm",
)  # fmt: skip
_TEMPORARY = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")
_JOINERS = "\u200c\u200d"  # Invisible, but part of Persian words and of emoji.

Found = tuple[Path, InputError | None]
MAX_FILE_BYTES = 256 * 2**20  # A file is read whole, and a folder of photos may hold a film.
MAX_ROUTES = 16  # To one folder. Folders that link to each other have countless.
_TANGLED = f"Links lead to this folder by more than {MAX_ROUTES} routes, so they form loops."


def as_text(path: str | os.PathLike[str]) -> str:
    r"""A path as valid Unicode. A byte that is not UTF-8 is written as in `caf\xe9`."""
    return os.fsencode(path).decode(errors="backslashreplace")


def printable(text: str) -> str:
    """Names come from users, and must not forge a line or steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if _is_harmless(char) else ascii(char)[1:-1] for char in text)


def _is_harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


def walk(paths: Iterable[Path], *skipped: Path | None) -> Iterator[Found]:
    """A file that is named is always tried. The search enters no folder that is `skipped`."""
    barred = frozenset(real_path(folder) for folder in skipped if folder)
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112 (pathlib's raises when it may not look)
            yield path, None
            continue
        below = files_below(path, barred)
        yield next(below, (path, InputError("missing_image", "The folder holds no image files.")))
        yield from below


def files_below(folder: Path, barred: frozenset[Path] = frozenset()) -> Iterator[Found]:
    """Files before folders. Links are followed, but never in a circle or into a `barred` folder."""
    routes: Counter[Path] = Counter()
    waiting = [(folder, real_path(folder), barred)]
    while waiting:
        folder, real, barred = waiting.pop()
        routes[real] += 1
        if routes[real] > MAX_ROUTES:
            yield folder, LinkLoopError("unreadable_file", _TANGLED)
            continue
        try:
            files, folders = list_folder(folder)
        except OSError as error:
            cause = f"The folder cannot be read: {error.strerror}."
            yield folder, InputError("unreadable_file", cause)
            continue
        yield from ((folder / name, None) for name in files)
        barred |= {real}
        for name in reversed(folders):
            target = real_path(real / name) if (folder / name).is_symlink() else real / name
            if target not in barred:
                waiting.append((folder / name, target, barred))


def real_path(path: Path) -> Path:
    """As `Path.resolve`, which raises on a loop of links."""
    return Path(os.path.realpath(path))


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of the files that may be images, and of the folders that may hold some."""
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not _is_clutter(entry.name)):
            if os.path.isdir(entry):  # noqa: PTH112
                folders.append(entry.name)
            elif _may_be_image(entry.name) and _is_safe_to_open(entry):
                files.append(entry.name)
    return sorted(files), sorted(folders)


def is_searched(below: Path) -> bool:
    """Whether a search of a folder would take up the file at this relative path."""
    return _may_be_image(below.name) and not any(map(_is_clutter, below.parts))


def _may_be_image(name: str) -> bool:
    return not name.lower().endswith(_NOTES + _TEMPORARY)


def _is_safe_to_open(entry: os.DirEntry[str]) -> bool:
    """A named pipe would wait for ever. A broken link is kept, so that it is reported."""
    return os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113


def read_file(path: Path) -> bytes:
    """A pipe is read too, as far as the limit."""
    with _as_unreadable():
        _check_size(path.stat())
        with path.open("rb") as file:
            return file.read() if path.is_file() else file.read(MAX_FILE_BYTES)


def check_plain_file(path: Path, limited: bool = True) -> None:
    """For a file that is read more than once. Opening a named pipe would wait for ever."""
    with _as_unreadable():
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, a socket or a device"
        raise InputError("unreadable_file", f"It is {kind}, and not a plain file.")
    if limited:
        _check_size(status)


def _check_size(status: os.stat_result) -> None:
    if status.st_size > MAX_FILE_BYTES:
        raise InputError("body_too_large", f"The file has more than {MAX_FILE_BYTES:,} bytes.")


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError("unreadable_file", f"The file cannot be read: {cause}.") from error


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER
