"""`demur predict`: answers files and folders with no server, as a table, JSON Lines or CSV."""

import hashlib
import io
import os
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, count, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from demur.bundle.folder import read_bundle
from demur.commands.output import (
    FormatName,
    emit,
)
from demur.commands.results import Result, choose_format
from demur.commands.watch import WatchedFolder, lacks_its_end, stamp_of
from demur.data.captures import capture_name, capture_origin
from demur.data.inspection import DRAWING_MARK
from demur.decisions.record import Model, RecordWriter
from demur.decisions.search import RecordReader
from demur.errors import DemurError, InputError, SettingError
from demur.images.decoding import frame_size, picture_of, pixels_of
from demur.images.files import Found, as_text, printable, read_file, walk
from demur.inference.answers import Answer
from demur.inference.devices import return_large_blocks_to_the_system
from demur.inference.predictor import Predictor, predict_each
from demur.inference.regions import draw_regions
from demur.inference.settings import ModelSettings
from demur.options import Positional
from demur.promises.evidence import Origin
from demur.terminal import run_command, warn

Batches = Generator[list[Result], None, None]

_LONGEST_STEM = 200  # Bytes. File systems allow 255 for the whole name.
_LONGEST_SUFFIX = 10

SOME_FAILED = 3


class PredictOptions(ModelSettings):
    """Answer image files with no server. The exit status is 3 when some of them were bad."""

    paths: Annotated[list[Path], Positional] = Field(
        [], description="image files, and folders to search for them"
    )
    format: FormatName | None = Field(
        None, description="of the output (default: a table on a terminal, else JSON Lines)"
    )
    review: Path | None = Field(None, description="copy the deferred images into this folder")
    top_k: PositiveInt | None = Field(
        None, description="in JSON Lines, keep only so many classes' probabilities"
    )
    members: bool = Field(False, description="in JSON Lines, add each member's probabilities")
    explain: bool = Field(False, description="in JSON Lines, add `explanation`, with any regions")
    draw: Path | None = Field(
        None,
        description="for an inspection: write each deferred image here, with its regions drawn",
    )
    record: Path | None = Field(None, description="keep every decision in this folder")
    watch: Path | None = Field(None, description="answer each image that arrives in this folder")
    settle: float = Field(
        1, gt=0, description="with --watch: seconds without a change before a file is read"
    )
    poll: bool = Field(False, description="with --watch: poll, as a network share needs")

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if bool(self.paths) == bool(self.watch):
            raise ValueError("give either image files and folders, or --watch FOLDER")
        return self

    @property
    def is_timed(self) -> bool:
        return bool(self.watch or self.record)

    @property
    def own_folders(self) -> tuple[Path | None, ...]:
        """No search enters them."""
        return self.review, self.draw, self.record


class Status:
    def __init__(self, files: Iterable[Found] | None) -> None:
        """Counting takes a pass over the folders, so it is done only for a bar that is seen."""
        self.troubled = False
        self._accepted = self._deferred = self._failed = self._copied = 0
        self._files = files
        self._console = Console(stderr=True, soft_wrap=True)
        self._one_screen = sys.stdout.isatty() and sys.stderr.isatty()
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=self._one_screen,  # So that the answers scroll above the bar.
            disable=not (files and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> None:
        if self._files and not self._bar.disable:
            self._bar.update(self._task, total=sum(1 for _ in self._files))
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def count(self, result: Result) -> None:
        if isinstance(result.outcome, DemurError):
            self._failed += 1
            self.complain(result.path, str(result.outcome), silently=self._one_screen)
        elif result.deferred:
            self._deferred += 1
            self._copied += result.copy is not None
        else:
            self._accepted += 1
        if not self._bar.disable:
            self._bar.advance(self._task)

    def warn(self, message: str) -> None:
        self.say(f"Warning: {message}", "yellow")

    def complain(self, path: Path, message: str, silently: bool = False) -> None:
        self.troubled = True
        if not silently:
            self.say(f"{as_text(path)}: {message}", "red")

    def summarise(self, review: Path | None) -> None:
        totals = (
            f"{self._accepted:,} accepted, {self._deferred:,} deferred, {self._failed:,} failed."
        )
        self.say(f"{totals} {self._copied:,} to review in {as_text(review)}." if review else totals)

    def say(self, message: str, style: str = "") -> None:
        self._console.print(Text(printable(message), style))


class ReviewFolder:
    def __init__(self, folder: Path, flag: str) -> None:
        self._folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:
            raise DemurError(f"Cannot write to {flag} {folder}: {error.strerror}.") from error

    def keep(self, image: Path, content: bytes) -> Path:
        """The copy's path. No file is replaced, and a copy that is there already is reused."""
        digest = hashlib.sha256(content).hexdigest()[:8]
        marks = ("" if n == 0 else f"-{digest}" if n == 1 else f"-{digest}-{n}" for n in count())
        copies = (self._folder / _name(image, mark) for mark in marks)
        try:
            return next(copy for copy in copies if _create(copy, content) or _holds(copy, content))
        except OSError as error:
            raise DemurError(f"Cannot copy it to {self._folder}: {error.strerror}.") from error


def _name(image: Path, mark: str) -> str:
    """Named as the service names its captures, so that no calibration takes it for a fair draw."""
    stem, extension = image.stem, image.suffix[1:]
    if not extension.isalnum() or len(extension) > _LONGEST_SUFFIX:
        stem, extension = image.name, "image"
    if capture_origin(image) == Origin.DEFERRED:
        stem = stem.removesuffix(".deferred")
    stem = stem.lstrip(".")
    while len(os.fsencode(stem)) > _LONGEST_STEM:
        stem = stem[:-1]
    return capture_name((stem or "image") + mark, "deferred", extension)


def _create(path: Path, content: bytes) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
    return True


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def main(argv: Sequence[str] | None = None) -> None:
    return_large_blocks_to_the_system()
    run_command("demur predict", PredictOptions, predict, argv)


def predict(options: PredictOptions) -> None:
    predictor = Predictor(read_bundle(options.model), options, options.device)
    if options.draw and not predictor.manifest.inspects:
        raise SettingError(f"--draw needs an inspection, and {options.model} is a classifier.")
    review = ReviewFolder(options.review, "--review") if options.review else None
    drawings = ReviewFolder(options.draw, "--draw") if options.draw else None
    output = choose_format(options.format, predictor.manifest.classes, options.is_timed)
    status = Status(walk(options.paths, *options.own_folders) if options.paths else None)
    for sentence in predictor.certificate.caveats:
        status.warn(sentence)
    batches = _listed(predictor, options)
    if options.watch:
        folder = WatchedFolder(options.watch, options.own_folders, options.settle, status.warn)
        batches = _watched(folder, predictor, options)
    if options.record:
        batches = _recorded(batches, options.record, Model.of(predictor))
    with status, closing(batches):
        emit(output.header)
        for result in chain.from_iterable(batches):
            try:
                if review and result.deferred:
                    result = replace(result, copy=review.keep(result.path, _again(result.path)))
                if options.explain or (drawings and result.deferred):
                    result = _explained(result, predictor, drawings)
            except DemurError as error:
                status.complain(result.path, str(error))
            emit(output.line(result))
            status.count(result)
    if "model" not in options.model_fields_set:
        status.say(f"Answered by the default model, {predictor.manifest.name}. See --model.")
    status.summarise(options.review)
    if status.troubled and not options.watch:
        sys.exit(SOME_FAILED)


def _listed(predictor: Predictor, options: PredictOptions) -> Batches:
    found = walk(options.paths, *options.own_folders)
    while batch := list(islice(found, predictor.manifest.max_batch)):
        yield _answer(batch, predictor, options)


def _watched(folder: WatchedFolder, predictor: Predictor, options: PredictOptions) -> Batches:
    """A file that changed as it was read, or that looks unfinished, is left for later."""
    if options.record:
        folder.resume((record := RecordReader(options.record)).stamps())
        for sentence in record.unreadable.values():
            warn(f"{sentence} Its images will be answered again.")
    for arrivals in folder.batches(predictor.manifest.max_batch, options.poll):
        results, whole = _answer([(each.path, None) for each in arrivals], predictor, options), []
        for (path, stamp, is_overdue), result in zip(arrivals, results, strict=True):
            looks_unfinished = result.is_cut_short or isinstance(result.outcome, InputError)
            if stamp_of(path) != stamp or (looks_unfinished and not is_overdue):
                folder.mark_unfinished(path)
            else:
                folder.mark_answered(path, stamp, result.sha256)
                whole.append(replace(result, stamp=stamp, time=datetime.now(UTC)))
        yield whole


def _answer(batch: Sequence[Found], predictor: Predictor, options: PredictOptions) -> list[Result]:
    """Where a hash is kept, the file is read here, so that it is of the bytes that are answered."""
    files = [error or (_read(path) if options.is_timed else path) for path, error in batch]
    results = []
    for (path, _), file, found in zip(batch, files, predict_each(predictor, files), strict=True):
        if isinstance(found, DemurError):
            result = Result(path, found)
        else:
            result = Result(path, Answer.of(found, predictor, options.top_k, options.members))
        if isinstance(file, bytes):
            digest = hashlib.sha256(file).hexdigest()
            result = replace(result, sha256=digest, is_cut_short=lacks_its_end(file))
        results.append(result)
    return results


def _read(path: Path) -> bytes | InputError:
    try:
        return read_file(path)
    except InputError as error:
        return error


def _recorded(batches: Batches, folder: Path, model: Model) -> Batches:
    """No answer is given before it is in the record."""
    with closing(RecordWriter(folder)) as record, closing(batches):
        record.write([])  # So that a folder that cannot be written is found out at the start.
        for batch in batches:
            time = record.write([result.decision(model) for result in batch])
            yield [replace(result, time=time) for result in batch]


def _again(image: Path) -> bytes:
    if not image.is_file():
        raise DemurError("It is not a plain file, so it cannot be copied for review or explained.")
    return read_file(image)


def _explained(result: Result, predictor: Predictor, drawings: ReviewFolder | None) -> Result:
    if not isinstance(answer := result.outcome, Answer):
        return result
    file, rule = _again(result.path), predictor.manifest.decode
    why = predictor.explainer.explain(pixels_of(file, rule), answer.ood, answer.defer, file)
    answer.explanation = why
    if not (drawings and answer.defer):
        return result
    drawn = draw_regions(picture_of(file, rule), why.regions or [], frame_size(file))
    drawn.save(jpeg := io.BytesIO(), "JPEG", quality=92)
    return replace(
        result,
        drawing=drawings.keep(result.path.with_suffix(f"{DRAWING_MARK}.jpg"), jpeg.getvalue()),
    )
