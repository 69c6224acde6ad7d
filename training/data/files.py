"""Turns a list of image files into samples, skipping the unreadable and linking the copies."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from PIL import Image

from service.core.arrays import Pixels
from service.core.errors import InputError
from service.core.images import DecodeRule, decode
from service.core.quotas import available_cores
from training.cache import Cache, Table, fingerprint
from training.data.copies import SKETCH_SIDE, link_copies
from training.data.samples import NO_LABEL, Dataset, Sample, chunks
from training.errors import DataError
from training.progress import track, warn

Part = Literal["train", "validation", "test"]

_PART_NAME = re.compile(
    r"(?:seg_)?(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)"
    r"|(?P<test>test(?:ing)?))(?:[ _-]?(?:set|data|images))?",
    re.IGNORECASE,
)
THUMBNAIL = DecodeRule(width=32, height=32, channels=3)
_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Entry:
    """An image file as a folder or a table lists it."""

    path: Path
    label: str | None  # None where it should have one, and has none.
    part: Part = "train"
    group: str | None = None


@dataclass(frozen=True, slots=True)
class _Look:
    digest: bytes
    likeness: bytes
    sketch: bytes


def part_named(name: str) -> Part | None:
    """Train, validation or test, as people name them: `Training`, `val`, `test_set`."""
    match = _PART_NAME.fullmatch(name)
    return next((part for part in get_args(Part) if match and match[part]), None)


def class_name(text: str) -> str:
    """Composed, since macOS writes accents decomposed, and free of undecodable bytes."""
    valid = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", valid).strip()


def likeness(thumbnail: Pixels) -> bytes:
    """Equal for one picture, whatever lossless file or array it came from."""
    return hashlib.sha256(thumbnail.tobytes()).digest()[:16]


def read_files(
    name: str, entries: Sequence[Entry], group_pattern: re.Pattern[str] | None, cache: Cache
) -> Dataset:
    looks = list(zip(entries, _look_at_all(entries, cache), strict=True))
    _list_skipped([f"{e.path}: {why}" for e, why in looks if isinstance(why, str)], cache)
    readable = [(entry, look) for entry, look in looks if isinstance(look, _Look)]
    if not readable:
        raise DataError(f"None of the {len(entries):,} files of {name} is a readable image.")

    sketches = np.stack([np.frombuffer(look.sketch, np.uint8) for _, look in readable])
    originals = link_copies(sketches, [entry.label or NO_LABEL for entry, _ in readable])
    groups = _groups([entry for entry, _ in readable], group_pattern)
    parts: dict[Part, list[Sample]] = {"train": [], "validation": [], "test": []}
    for (entry, look), original, group in zip(readable, originals, groups, strict=True):
        ties = {look.likeness, readable[original][1].likeness, group} - {None}
        parts[entry.part].append(
            Sample(entry.path, entry.label or NO_LABEL, look.digest, frozenset(ties))
        )
    return Dataset(name, parts["train"], parts["validation"], parts["test"])


def _look_at_all(entries: Sequence[Entry], cache: Cache) -> list[_Look | str]:
    looks: list[_Look | str] = []
    with cache.table("files-1") as table, ThreadPoolExecutor(available_cores()) as pool:
        for batch in track(chunks(entries, 32), f"Reading {len(entries):,} files"):
            looks += _look_at_batch(batch, table, pool)
    return looks


def _look_at_batch(
    entries: Sequence[Entry], table: Table, pool: ThreadPoolExecutor
) -> list[_Look | str]:
    """Only content that the cache has not met is decoded."""
    digests = [_digest(entry) for entry in entries]
    known = {digest: table.get(digest) for digest in digests if isinstance(digest, bytes)}
    new = {
        digest: entry.path
        for digest, entry in zip(digests, entries, strict=True)
        if isinstance(digest, bytes) and known[digest] is None
    }
    decoded = dict(zip(new, pool.map(_appearance, new.values()), strict=True))
    table.update({digest: seen for digest, seen in decoded.items() if isinstance(seen, bytes)})

    def look(digest: bytes) -> _Look | str:
        seen = known[digest] or decoded[digest]
        return seen if isinstance(seen, str) else _Look(digest, seen[:16], seen[16:])

    return [look(digest) if isinstance(digest, bytes) else digest for digest in digests]


def _digest(entry: Entry) -> bytes | str:
    """The content's hash, or why the entry is skipped."""
    if entry.label is None:
        return "It has no label."
    try:
        with entry.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    except (OSError, ValueError) as error:
        return f"{getattr(error, 'strerror', error)}."


def _appearance(path: Path) -> bytes | str:
    """A hash of the pixels and then a small grey sketch, or why the file is skipped."""
    try:
        pixels = decode(path.read_bytes(), THUMBNAIL)
    except (OSError, InputError) as error:
        return str(error)
    sketch = Image.fromarray(pixels).convert("L").reduce(THUMBNAIL.width // SKETCH_SIDE)
    return likeness(pixels) + sketch.tobytes()


def _groups(entries: Sequence[Entry], pattern: re.Pattern[str] | None) -> list[str | None]:
    if pattern is None:
        return [entry.group for entry in entries]
    matches = [pattern.search(entry.path.name) for entry in entries]
    if not any(matches):
        raise DataError(
            f"--group-pattern {pattern.pattern!r} matches no file name, such as "
            f"{entries[0].path.name!r}. It is a regular expression."
        )
    if unmatched := matches.count(None):
        warn(f"--group-pattern does not match {unmatched:,} file names; each counts on its own.")
    return [
        match[min(1, pattern.groups)] if match else entry.group
        for entry, match in zip(entries, matches, strict=True)
    ]


def _list_skipped(lines: list[str], cache: Cache) -> None:
    if not lines:
        return
    lines = [line if line.isprintable() else ascii(line) for line in lines]
    message = "\n  ".join([f"skipped {len(lines):,} file(s):", *lines[:_SHOWN]])
    if len(lines) > _SHOWN:
        listing = f"skipped-{fingerprint(lines)[:8]}.txt"
        cache.write(listing, "\n".join([*lines, ""]).encode())
        message += f"\n  All of them are listed in {cache.folder / listing}."
    warn(message)
