"""Lines for standard output, as a table, JSON Lines or CSV. In each, users' text stays text."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from demur.errors import DemurError
from demur.images.files import printable

FormatName = Literal["table", "jsonl", "csv"]
Cell = str | float | bool | list[str] | None

PIPE_CLOSED = 141  # What a shell shows for a program that SIGPIPE ended.

_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # Spreadsheets take wide forms too.
_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")


def start_format(name: FormatName | None) -> FormatName:
    """The format to use, with standard output set up for it."""
    on_terminal = sys.stdout.isatty()
    if name == "csv" and isinstance(sys.stdout, io.TextIOWrapper) and not on_terminal:
        sys.stdout.reconfigure(encoding="utf-8")
    return name or ("table" if on_terminal else "jsonl")


def json_line(fields: Mapping[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":")) + "\n"


def csv_line(values: Iterable[Cell]) -> str:
    text = io.StringIO()
    # All text is quoted, since some spreadsheets also start a cell at a semicolon.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(map(_cell, values))
    return text.getvalue()


def _cell(value: Cell) -> str | float:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return value
    text = printable(value if isinstance(value, str) else "|".join(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class Columns:
    """The widths are fixed, so that a row can be shown before the next is known."""

    def __init__(self, widths: Sequence[int]) -> None:
        self._console = Console(soft_wrap=True)
        self._widths = widths

    def row(self, cells: Iterable[str], last: str, style: str) -> str:
        shown = zip(map(printable, cells), self._widths, strict=True)
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in shown]
        with self._console.capture() as capture:
            self._console.print(Text("  ".join([*padded, printable(last)]), style))
        return capture.get()


def confidence_cell(confidence: float | None) -> str:
    if confidence is None:
        return ""
    return (">99.9%" if confidence > 0.999 else f"{confidence:.1%}").rjust(10)


def emit(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Python flushes once more as it exits, and would complain of the same thing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(PIPE_CLOSED)
        raise DemurError(f"Cannot write the answers: {error.strerror}.") from error
