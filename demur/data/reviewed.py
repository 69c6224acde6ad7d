"""A capture folder, with the labels that reviewers have given, as a data set."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from demur.data.cache import Cache
from demur.data.captures import DATABASE, capture_time
from demur.data.files import Entry, read_files
from demur.data.labels import LabelStore
from demur.data.options import DataOptions
from demur.data.samples import Dataset
from demur.errors import DataError
from demur.images.bit_depth import FULL_DEPTH
from demur.promises.evidence import Origin
from demur.terminal import say

MAX_SERVED = 20_000  # The latest so many audit images are searched for a change.


def read_reviewed(folder: Path, options: DataOptions, cache: Cache) -> Dataset:
    """Audit images that are no fair draw count as deferred."""
    unlabelled = DataError(
        f"No capture in {folder} has a label. Label some at /review, or give --review-database if "
        f"the labels are in PostgreSQL."
        + f" To calibrate with no labels, give {folder / 'audit'}."
        * (not options.stated_good())
    )
    if not (options.database_url or (folder / DATABASE).exists()):
        raise unlabelled
    with closing(LabelStore(folder, options.database_url, only_to_read=True)) as store:
        judged, audit, latest = store.judged(), store.audit(), store.latest_audit(MAX_SERVED)
    if not judged:
        raise unlabelled
    skipped = sum(each.verdict.state == "skipped" for each in audit.judged)
    say(
        f"{folder} has labels for {len(audit.judged) - skipped:,} of its {audit.captured:,} audit "
        f"images, and verdicts for {len(judged) - len(audit.judged):,} deferred ones."
        + f" {skipped:,} audit images were skipped."
        * bool(skipped)
    )
    entries = [Entry(each.path, each.verdict.name) for each in judged]
    bit_depth = options.stated_bit_depth() or FULL_DEPTH
    dataset = read_files(folder.resolve().name, entries, options.group_pattern, cache, bit_depth)
    favoured = {each.path for each, fair in zip(audit.judged, audit.fair, strict=True) if not fair}
    samples = [
        replace(s, origin=Origin.DEFERRED) if s.source in favoured else s for s in dataset.train
    ]
    served = [(each.model, capture_time(each.path), each.answer) for each in latest]
    return replace(dataset, train=samples, served=served)
