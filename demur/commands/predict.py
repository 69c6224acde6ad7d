"""`demur predict`: answers files and folders with no server, as a table, JSON Lines or CSV."""

import base64
import csv
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, tee
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from demur.bundle.folder import read_bundle
from demur.data.captures import capture_name, capture_origin
from demur.data.inspection import DRAWING_MARK
from demur.errors import DemurError, InferenceError, InputError, SettingError
from demur.images.decoding import frame_size, picture_of, pixels_of
from demur.images.files import as_text, printable, read_file, walk
from demur.inference.answers import Answer
from demur.inference.devices import return_large_blocks_to_the_system
from demur.inference.predictor import Predictor, predict_each
from demur.inference.regions import draw_regions
from demur.inference.settings import ModelSettings
from demur.options import Positional
from demur.promises.evidence import Origin
from demur.terminal import run_command

FormatName = Literal["table", "jsonl", "csv"]

_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # Spreadsheets take wide forms too.
_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")
_WIDEST_LABEL = 30

_LONGEST_STEM = 200  # Bytes. File systems allow 255 for the whole name.
_LONGEST_SUFFIX = 10

SOME_FAILED = 3
PIPE_CLOSED = 141  # What a shell shows for a program that SIGPIPE ended.


class PredictOptions(ModelSettings):
    """Answer image files with no server. The exit status is 3 when some of them were bad."""

    paths: Annotated[list[Path], Positional] = Field(
        description="image files, and folders to search for them"
    )
    format: FormatName | None = Field(
        None, description="(default: a table on a terminal, else JSON Lines)"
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


@dataclass(frozen=True)
class Result:
    path: Path
    outcome: Answer | InputError | InferenceError
    copy: Path | None = None  # In the review folder.
    drawing: Path | None = None

    @property
    def deferred(self) -> bool:
        return isinstance(self.outcome, Answer) and self.outcome.defer

    def fields(self) -> dict[str, Any]:
        """Those of the HTTP answer, and the paths."""
        fields: dict[str, Any] = {"path": as_text(self.path)}
        if (exact := os.fsencode(self.path)) != fields["path"].encode():
            fields["path_base64"] = base64.b64encode(exact).decode()
        if isinstance(self.outcome, Answer):
            fields |= self.outcome.model_dump()
        else:
            fields["error"] = {"code": self.outcome.code, "detail": str(self.outcome)}
        written = {"copy": self.copy, "drawing": self.drawing}
        return fields | {name: as_text(path) for name, path in written.items() if path}


class JsonLines:
    header = ""

    def line(self, result: Result) -> str:
        return json.dumps(result.fields(), separators=(",", ":")) + "\n"


class Csv:
    COLUMNS = (
        "path", "label", "index", "confidence", "defer", "reasons", "prediction_set", "ood",
        "ood_score", "ood_p_value", "total", "mean_entropy", "mean_kl", "variance", "model",
        "copy", "error", "detail",
    )  # fmt: skip
    header = ",".join(COLUMNS) + "\n"

    def line(self, result: Result) -> str:
        fields = result.fields()
        fields |= fields.get("uncertainty") or {}
        if error := fields.get("error"):
            fields |= {"error": error["code"], "detail": error["detail"]}
        text = io.StringIO()
        # All text is quoted, since some spreadsheets also start a cell at a semicolon.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(_cell(fields.get(column)) for column in self.COLUMNS)
        return text.getvalue()


class Table:
    """The path comes last, so that the widths are known before the first file is."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._console = Console(soft_wrap=True)
        widest = max(cell_len(printable(name)) for name in [*classes, "Label"])
        self._widths = (7, min(widest, _WIDEST_LABEL), 10, 19)
        self.header = self._row(["Verdict", "Label", "Confidence", "Why"], "Path", "bold")

    def line(self, result: Result) -> str:
        outcome, path = result.outcome, as_text(result.path)
        if not isinstance(outcome, Answer):
            return self._row(["error", "", "", outcome.code], f"{path}: {outcome}", "red")
        verdict, style = ("defer", "yellow") if outcome.defer else ("accept", "")
        why = ", ".join(outcome.reasons)
        confidence = ""
        if outcome.confidence is not None:
            confidence = ">99.9%" if outcome.confidence > 0.999 else f"{outcome.confidence:.1%}"
        return self._row([verdict, outcome.label, confidence.rjust(10), why], path, style)

    def _row(self, cells: Iterable[str], last: str, style: str) -> str:
        shown = zip(map(printable, cells), self._widths, strict=True)
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in shown]
        with self._console.capture() as capture:
            self._console.print(Text("  ".join([*padded, printable(last)]), style))
        return capture.get()


def choose_format(name: FormatName | None, classes: Sequence[str]) -> Table | JsonLines | Csv:
    on_terminal = sys.stdout.isatty()
    if name == "csv":
        if isinstance(sys.stdout, io.TextIOWrapper) and not on_terminal:
            sys.stdout.reconfigure(encoding="utf-8")
        return Csv()
    return Table(classes) if name == "table" or (on_terminal and not name) else JsonLines()


def _cell(value: str | float | bool | list[str] | None) -> str | float:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return value
    text = printable(value if isinstance(value, str) else "|".join(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class Status:
    def __init__(self, count_files: Callable[[], int]) -> None:
        """Counting takes a pass over the folders, so it is done only for a bar that is seen."""
        self.troubled = False
        self._accepted = self._deferred = self._failed = self._copied = 0
        self._count_files = count_files
        self._console = Console(stderr=True, soft_wrap=True)
        self._one_screen = sys.stdout.isatty() and sys.stderr.isatty()
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=self._one_screen,  # So that the answers scroll above the bar.
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, total=self._count_files())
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
    output = choose_format(options.format, predictor.manifest.classes)
    status = Status(lambda: sum(1 for _ in walk(options.paths, options.review, options.draw)))
    for sentence in predictor.certificate.caveats:
        status.warn(sentence)
    with status, closing(_results(predictor, options)) as results:
        _write(output.header)
        for result in results:
            try:
                if review and result.deferred:
                    result = replace(result, copy=review.keep(result.path, _again(result.path)))
                if options.explain or (drawings and result.deferred):
                    result = _explained(result, predictor, drawings)
            except DemurError as error:
                status.complain(result.path, str(error))
            _write(output.line(result))
            status.count(result)
    if "model" not in options.model_fields_set:
        status.say(f"Answered by the default model, {predictor.manifest.name}. See --model.")
    status.summarise(options.review)
    if status.troubled:
        sys.exit(SOME_FAILED)


def _results(predictor: Predictor, options: PredictOptions) -> Generator[Result, None, None]:
    listed, asked = tee(walk(options.paths, options.review, options.draw))
    with closing(predict_each(predictor, (error or path for path, error in asked))) as outcomes:
        for (path, _), outcome in zip(listed, outcomes, strict=True):
            if isinstance(outcome, DemurError):
                yield Result(path, outcome)
            else:
                yield Result(path, Answer.of(outcome, predictor, options.top_k, options.members))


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


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Python flushes once more as it exits, and would complain of the same thing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(PIPE_CLOSED)
        raise DemurError(f"Cannot write the answers: {error.strerror}.") from error
