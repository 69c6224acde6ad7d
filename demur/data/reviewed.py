"""A capture folder, with the labels that reviewers have given, as a data set.

Nothing is written there, and the label store is not needed, so any user who may read it can.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from heapq import nlargest
from pathlib import Path

import numpy as np

from demur.bundle.folder import read_bundle
from demur.data.cache import Cache
from demur.data.captures import (
    DATABASE,
    UNCAPTURED,
    Location,
    capture_time,
    list_captures,
    random_bits,
    read_record,
)
from demur.data.files import Entry, read_files
from demur.data.label_database import Database
from demur.data.options import DataOptions
from demur.data.samples import Dataset
from demur.data.served import model_captures
from demur.data.verdicts import Journal, JournalEntry
from demur.errors import DataError, StoreError
from demur.images.bit_depth import FULL_DEPTH
from demur.inference.predictor import bundle_id
from demur.promises.eligibility import in_proportion
from demur.promises.evidence import Origin
from demur.terminal import say

MAX_SERVED = 20_000  # The latest so many audit images are searched for a change.


def read_reviewed(folder: Path, options: DataOptions, cache: Cache) -> Dataset:
    """Audit images that are no fair draw count as deferred."""
    judged = [e for e in read_verdicts(folder, options.database_url) if e.queue != UNCAPTURED]
    if not judged:
        raise DataError(
            f"No capture in {folder} has a label. Label some at /review, or give --review-database "
            "if an earlier release left the labels in PostgreSQL."
            + f" To calibrate with no labels, give {folder / 'audit'}."
            * (not options.stated_good())
        )
    audit = [each for each in judged if each.queue == "audit"]
    by_model: dict[str, tuple[int, int]] = {}
    for each in audit:
        each.count_audit(by_model)
    sizes = [sum(size[side] for size in by_model.values()) for side in (0, 1)]
    names = list(list_captures(folder, "audit"))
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
    if (journal := Journal(folder)).identity():
        yield from (entry for entry, _ in journal.read())
    elif url or (folder / DATABASE).exists():
        with closing(Database(folder, url, read_only=True)) as database:
            database.use_schema(Location.read(folder))
            yield from database.entries()


def refuse_several_models(folder: Path) -> None:
    """A service with `--models` has a capture folder for each model in it."""
    if found := sorted(folder.glob("*/.audit.lock")):
        raise DataError(
            f"{folder} holds a capture folder for each model, and their labels must not be mixed. "
            f"Give one of them, such as {found[0].parent}."
        )


def refuse_another_models(folder: Path, model: Path) -> None:
    """Under `--models`, a bundle that has answered for a neighbour, and never in this folder."""
    own = folder.resolve()
    if own not in (products := model_captures(own.parent)):
        return
    bundle = read_bundle(model)
    identity = bundle_id(bundle)
    served = [
        (f, note) for f, notes in products.items() for note in notes if note.bundle == identity
    ]
    # Where it was served alone counts only if it never was as a product.
    owners = [f for f, note in served if note.key] or [f for f, _ in served]
    if owners and own not in owners:
        names = " and ".join(sorted({repr(each.name) for each in owners}))
        raise DataError(
            f"{model} was served as {names}, and {folder} has the captures of another model. "
            f"Give its own folder in {own.parent}."
        )
    if set(bundle.manifest.classes).isdisjoint(products[own][-1].classes):
        raise DataError(f"{model} shares no class with the model whose captures are in {folder}.")
