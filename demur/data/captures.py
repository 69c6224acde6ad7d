"""The captures that reviewers have labelled, as a data set."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import Field

from demur.data.cache import Cache
from demur.data.files import Entry, read_files
from demur.data.labels import LabelStore
from demur.data.samples import FOREIGN, Dataset, Sample
from demur.data.sources import read_dataset
from demur.errors import DataError
from demur.images.bit_depth import FULL_DEPTH
from demur.service.review.capture import DATABASE, DatabaseOptions, is_capture_folder
from demur.terminal import say, warn
from demur.training.options import DataOptions


@dataclass(frozen=True, slots=True, eq=False)
class FavouredSample(Sample):
    """An audit image of a kind that reviewers labelled more eagerly than the rest."""

    @property
    def was_deferred(self) -> bool:
        return True


class LabelledDataOptions(DatabaseOptions, DataOptions):
    data: str = Field(description="class folders, a CSV, a .npz, or a reviewed capture folder")


def read_labelled(options: LabelledDataOptions, cache: Cache) -> Dataset:
    if is_capture_folder(path := Path(options.data).expanduser()):
        return read_reviewed(path, options, cache)
    return read_dataset(options, cache, keep_loose=True)


def read_reviewed(folder: Path, options: LabelledDataOptions, cache: Cache) -> Dataset:
    """Only a fair draw of the audit may certify. All the others count as deferred."""
    url = options.database_url
    if not (url or (folder / DATABASE).exists()):
        raise DataError(
            f"{folder} is a capture folder with no {DATABASE}. Label its images with `demur serve "
            "--review-key`, or give --review-database if the labels are in PostgreSQL."
        )
    with closing(LabelStore(folder, url, only_to_read=True)) as store:
        judged, (audit, captured) = store.judged(), store.audit()
    labelled = [each for each in judged if each.verdict.state != "skipped"]
    if not labelled:
        raise DataError(f"No capture in {folder} has a label yet. Label some at /review.")
    skipped = sum(image.capture.verdict.state == "skipped" for image in audit)
    say(
        f"{folder} has labels for {len(audit) - skipped:,} of its {captured:,} audit images, and "
        f"for {sum(each.queue == 'deferred' for each in labelled):,} deferred ones."
    )
    if skipped:
        warn(f"reviewers skipped {skipped:,} audit images. If those are hard, every rate flatters.")
    entries = [Entry(each.path, each.verdict.label or FOREIGN) for each in labelled]
    bit_depth = options.stated_bit_depth() or FULL_DEPTH
    dataset = read_files(folder.resolve().name, entries, None, cache, bit_depth)
    favoured = {image.capture.path for image in audit if not image.in_proportion}
    samples = [
        FavouredSample(s.source, s.label, s.digest, s.group_keys) if s.source in favoured else s
        for s in dataset.train
    ]
    return replace(dataset, train=samples)
