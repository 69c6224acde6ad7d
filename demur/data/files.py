"""Turns a list of image files into samples, skipping the unreadable and linking near-duplicates."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from demur.data.alignment import SKETCH_SIDE
from demur.data.cache import Cache, Table, fingerprint
from demur.data.captures import capture_origin, capture_time
from demur.data.copies import FEW_COPIES, exported_from, link_copies
from demur.data.samples import Dataset, Sample, chunks
from demur.data.verdicts import MEANS_NO_LABEL
from demur.errors import DataError, InputError
from demur.images.bit_depth import FULL_DEPTH, eight_bit, highest_value
from demur.images.decoding import MAX_PIXELS, DecodeRule, open_image, to_pixels
from demur.images.files import check_plain_file, printable, read_file
from demur.inference.devices import available_cores
from demur.promises.evidence import NO_LABEL, Origin
from demur.tensors import Pixels
from demur.terminal import say, track, warn

Part = Literal["train", "validation", "test"]

_PART_NAME = re.compile(
    r"(?:seg_)?(?:(?P<train>train(?:ing)?)"
    r"|(?P<validation>val(?:id(?:ation|ate)?)?|dev|public[ _-]?test)"
    r"|(?P<test>(?:private[ _-]?)?test(?:ing)?))(?:[ _-]?(?:set|data|images|20\d\d))?",
    re.IGNORECASE,
)
THUMBNAIL = DecodeRule(width=32, height=32, channels=3)
_SKETCH = {"width": SKETCH_SIDE, "height": SKETCH_SIDE, "channels": 1}
_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Entry:
    """An image file as a folder or a table lists it."""

    path: Path
    label: str | None  # None where it should have one, and has none.
    part: Part = "train"
    group: str | None = None
    why_unlabelled: str = "It has no label."


@dataclass(frozen=True, slots=True)
class _FileInfo:
    digest: bytes
    pixel_hash: bytes
    sketch: bytes
    highest_value: int | None  # Of a 16-bit file.

    @classmethod
    def of(cls, digest: bytes, record: bytes) -> "_FileInfo":
        end = 16 + SKETCH_SIDE**2
        highest = int.from_bytes(record[end:]) if record[end:] else None
        return cls(digest, record[:16], record[16:end], highest)


def part_named(name: str) -> Part | None:
    """Train, validation or test, as people name them: `Training`, `val`, `test_set`."""
    match = _PART_NAME.fullmatch(name)
    return next((part for part in get_args(Part) if match and match[part]), None)


def labelled_entry(
    path: Path, given: set[str], part: Part, group: str | None = None, marks: Container[str] = ()
) -> Entry:
    """It has a label only if all who gave one agree. `marks` are further names for none."""
    labels = sorted(
        each for each in given if each not in marks and not MEANS_NO_LABEL.fullmatch(each)
    )
    entry = Entry(path, labels[0] if len(labels) == 1 else None, part, group or None)
    if len(labels) > 1:
        return replace(entry, why_unlabelled=f"Its labels disagree: {labels}.")
    if given and not labels:
        why = f"It has no label: {min(given)!r} means none. If that is a class, rename it."
        return replace(entry, why_unlabelled=why)
    return entry


def class_name(text: str) -> str:
    """Composed, since macOS writes accents decomposed. Undecodable bytes are spelled out."""
    return unicodedata.normalize("NFC", _valid(text)).strip()


def _valid(text: str) -> str:
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeError:  # JSON can spell half a character.
        return text.encode(errors="backslashreplace").decode()


def thumbnail_rule(bit_depth: int) -> DecodeRule:
    return THUMBNAIL.model_copy(update={"bit_depth": bit_depth})


def pixel_hash(thumbnail: Pixels) -> bytes:
    """Equal for one picture, whatever lossless file or array it came from."""
    return hashlib.sha256(thumbnail.tobytes()).digest()[:16]


def read_files(
    name: str,
    entries: Sequence[Entry],
    group_pattern: re.Pattern[str] | None,
    cache: Cache,
    bit_depth: int = FULL_DEPTH,
) -> Dataset:
    if entries and all(entry.label is None for entry in entries):
        raise DataError(
            f"None of the {len(entries):,} files of {name} has a label. Of {entries[0].path.name}: "
            f"{entries[0].why_unlabelled} In a table, --label-column names another column."
        )
    infos = list(zip(entries, _inspect_all(entries, cache, bit_depth), strict=True))
    _list_skipped([f"{e.path}: {why}" for e, why in infos if isinstance(why, str)], cache)
    readable = [(entry, info) for entry, info in infos if isinstance(info, _FileInfo)]
    if not readable:
        raise DataError(f"None of the {len(entries):,} files of {name} is a readable image.")

    originals = _originals(readable, cache, bit_depth)
    groups = _groups([entry for entry, _ in readable], group_pattern)
    parts: dict[Part, list[Sample]] = {"train": [], "validation": [], "test": []}
    for (entry, info), original, group in zip(readable, originals, groups, strict=True):
        source = exported_from(entry.path)  # By which an update knows a later export's versions.
        group = group or (source and f"{entry.label}/{source}")
        named = group and fingerprint([_valid(group)])  # A bundle stores it, and keeps no names.
        group_keys = {info.pixel_hash, original.pixel_hash, named or None} - {None}
        parts[entry.part].append(
            Sample(
                entry.path,
                entry.label or NO_LABEL,
                info.digest,
                frozenset(group_keys),
                origin=capture_origin(entry.path) or Origin.PERHAPS_SEEN,
                time=capture_time(entry.path),
            )
        )
    deep = [info.highest_value for _, info in readable if info.highest_value is not None]
    highest = max(deep, default=None)
    train, validation, test = parts.values()
    return Dataset(name, train, validation, test, bit_depth, highest, len(infos) - len(readable))


def _originals(
    files: Sequence[tuple[Entry, _FileInfo]], cache: Cache, bit_depth: int
) -> list[_FileInfo]:
    """For each file, the first of its class that shows the same object."""
    classes = defaultdict(list)
    for position, (entry, _) in enumerate(files):
        classes[entry.label].append(position)
    originals, joined = [info for _, info in files], 0
    with cache.table(f"copies-2-{bit_depth}") as table:
        for label, members in track(list(classes.items()), "Looking for copies"):
            members.sort(key=lambda position: (files[position][1].digest, files[position][0].path))
            paths, infos = [files[m][0].path for m in members], [files[m][1] for m in members]
            key = fingerprint([*map(os.fsencode, paths), *(each.digest for each in infos)]).encode()
            if (record := table.get(key)) is None:
                sketches = np.frombuffer(b"".join(each.sketch for each in infos), np.uint8)
                links = link_copies(sketches.reshape(len(infos), SKETCH_SIDE, -1), paths, bit_depth)
                record = np.array([*links.firsts, links.left_apart], np.uint32).tobytes()
                table.update({key: record})
            *firsts, left_apart = np.frombuffer(record, np.uint32).tolist()
            for position, first in zip(members, firsts, strict=True):
                originals[position] = infos[first]
            joined += len(firsts) - len(set(firsts))
            if left_apart:
                warn(
                    f"{left_apart:,} files of the class {label!r} look alike, and are so many that "
                    "they count as different parts under a fixed camera. If they show one object, "
                    "join them with --group-pattern or --group-column."
                )
            _warn_of_a_common_name(paths)
    if joined:
        say(f"Joined {joined:,} of {len(files):,} files to others, as copies or further shots.")
    return originals


def _warn_of_a_common_name(paths: Sequence[Path]) -> None:
    """An export makes about as many versions of each photograph."""
    sources = Counter(filter(None, map(exported_from, paths)))
    usual = min(sources.values()) if len(sources) > 1 else 1
    for source, count in sources.most_common(1):
        if count > max(FEW_COPIES, 3 * usual):
            warn(
                f"{count:,} files are named as versions of {printable(source)!r}, and count as one "
                "object. If they are different photographs, give them names of their own."
            )


def _inspect_all(entries: Sequence[Entry], cache: Cache, bit_depth: int) -> list[_FileInfo | str]:
    infos: list[_FileInfo | str] = []
    rule = thumbnail_rule(bit_depth)
    with (
        cache.table(f"files-3-{bit_depth}") as table,
        ThreadPoolExecutor(available_cores()) as pool,
    ):
        for batch in track(chunks(entries, 32), f"Reading {len(entries):,} files"):
            infos += _inspect_batch(batch, rule, table, pool)
    return infos


def _inspect_batch(
    entries: Sequence[Entry], rule: DecodeRule, table: Table, pool: ThreadPoolExecutor
) -> list[_FileInfo | str]:
    """Only content that the cache has not met is decoded."""
    digests = [_digest(entry) for entry in entries]
    known = {digest: table.get(digest) for digest in digests if isinstance(digest, bytes)}
    new = {
        digest: entry.path
        for digest, entry in zip(digests, entries, strict=True)
        if isinstance(digest, bytes) and known[digest] is None
    }
    records = pool.map(partial(_hash_and_sketch, rule=rule), new.values())
    decoded = dict(zip(new, records, strict=True))
    table.update({digest: seen for digest, seen in decoded.items() if isinstance(seen, bytes)})

    def info(digest: bytes) -> _FileInfo | str:
        seen = known[digest] or decoded[digest]
        return seen if isinstance(seen, str) else _FileInfo.of(digest, seen)

    return [info(digest) if isinstance(digest, bytes) else digest for digest in digests]


def _digest(entry: Entry) -> bytes | str:
    """The content's hash, or why the entry is skipped."""
    if entry.label is None:
        return entry.why_unlabelled
    try:
        check_plain_file(entry.path)
        with entry.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    except InputError as error:
        return str(error).removeprefix("The file cannot be read: ")
    except OSError as error:
        return f"{error.strerror}."


def _hash_and_sketch(path: Path, rule: DecodeRule) -> bytes | str:
    """The record of a `_FileInfo`, or why the file is skipped."""
    try:
        data = read_file(path)
        with open_image(data, rule, MAX_PIXELS) as opened:
            highest = highest_value(opened.image)
            if highest is None or not highest >> rule.bit_depth:
                image = eight_bit(opened.image, rule.bit_depth)
                sketch = to_pixels(image, rule.model_copy(update=_SKETCH))
                record = pixel_hash(to_pixels(image, rule)) + sketch.tobytes()
                return record + (b"" if highest is None else highest.to_bytes(2))
    except InputError as error:
        return str(error)
    raise DataError(  # Skipping the bright images would bias all the rest.
        f"{path} has values up to {highest:,}, which are past --bit-depth {rule.bit_depth}."
    )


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
    lines = list(map(printable, lines))
    message = "\n  ".join([f"skipped {len(lines):,} file(s):", *lines[:_SHOWN]])
    if len(lines) > _SHOWN:
        listing = f"skipped-{fingerprint(lines)[:8]}.txt"
        cache.write(listing, "\n".join([*lines, ""]).encode())
        message += f"\n  All of them are listed in {cache.folder / listing}."
    warn(message)
