"""A capture folder, with the labels that reviewers have given, as a data set.

Nothing is written there, and the label store is not needed, so any user who may read it can.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from heapq import nlargest
from pathlib import Path

import numpy as np

from demur.data.cache import Cache
from demur.data.captures import DATABASE, capture_time, list_captures, random_bits, read_record
from demur.data.files import Entry, read_files
from demur.data.label_database import Database
from demur.data.options import DataOptions
from demur.data.samples import Dataset
from demur.data.verdicts import Journal, JournalEntry
from demur.errors import DataError, StoreError
from demur.images.bit_depth import FULL_DEPTH
from demur.promises.eligibility import in_proportion
from demur.promises.evidence import Origin
from demur.terminal import say

MAX_SERVED = 20_000  # The latest so many audit images are searched for a change.


def read_reviewed(folder: Path, options: DataOptions, cache: Cache) -> Dataset:
    """Audit images that are no fair draw count as deferred."""
    if not (judged := read_verdicts(folder, options.database_url)):
        raise DataError(
            f"No capture in {folder} has a label. Label some at /review, or give --review-database "
            "if an earlier release left the labels in PostgreSQL."
            + f" To calibrate with no labels, give {folder / 'audit'}."
            * (not options.stated_good())
        )
    audit = [each for each in judged if each.queue == "audit"]
    latest = {each.model: each.audited for each in sorted(judged, key=lambda each: each.time)}
    sizes, names = np.sum(list(latest.values()), axis=0), list(list_captures(folder, "audit"))
    skipped = sum(each.state == "skipped" for each in audit)
    say(
        f"{folder} has labels for {len(audit) - skipped:,} of its {max(sum(sizes), len(names)):,} "
        f"audit images, and verdicts for {len(judged) - len(audit):,} deferred ones."
        + f" {skipped:,} audit images were skipped."
        * bool(skipped)
    )
    entries = [Entry(folder / each.file, each.verdict.name) for each in judged]
    bit_depth = options.stated_bit_depth() or FULL_DEPTH
    dataset = read_files(folder.resolve().name, entries, options.group_pattern, cache, bit_depth)
    deferred = np.array([each.answer["defer"] for each in audit], bool)
    fair = in_proportion(deferred, np.array([random_bits(each.id) for each in audit]), sizes)
    favoured = {folder / each.file for each, kept in zip(audit, fair, strict=True) if not kept}
    samples = [
        replace(s, origin=Origin.DEFERRED) if s.source in favoured else s for s in dataset.train
    ]
    served = [
        (record[0], capture_time(image), record[1])
        for name in nlargest(MAX_SERVED, names)
        if (record := read_record(image := folder / "audit" / name))
    ]
    return replace(dataset, train=samples, served=served)


def read_verdicts(folder: Path, url: str | None = None) -> list[JournalEntry]:
    """The one that holds for each capture that has any, the oldest capture first."""
    try:
        latest = {each.id: each for each in sorted(_entries(folder, url), key=lambda e: e.time)}
    except (StoreError, OSError) as error:
        raise DataError(f"Cannot read the labels of {folder}: {error}") from None
    return [each for _, each in sorted(latest.items()) if each.state != "waiting"]


def _entries(folder: Path, url: str | None) -> Iterator[JournalEntry]:
    """A folder that no service has opened since the first release has no journal."""
    journal = Journal(folder)
    has_only_sqlite = not journal.identity() and (folder / DATABASE).exists()
    for store in [None] * has_only_sqlite + [url] * bool(url):
        with closing(Database(folder, store, read_only=True)) as database:
            yield from database.entries()
    yield from (entry for entry, _ in journal.read())
