"""A result as a line of a table, of JSON Lines or of CSV. In each, a name is only ever text."""

import base64
import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from service.core.answers import Answer
from service.core.errors import InferenceError, InputError
from service.core.names import as_text, printable
from service.predict.options import FormatName

_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # Spreadsheets take wide forms too.
_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")
_WIDEST_LABEL = 30


@dataclass(frozen=True)
class Result:
    path: Path
    outcome: Answer | InputError | InferenceError
    copy: Path | None = None  # In the review folder.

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
        return fields | ({"copy": as_text(self.copy)} if self.copy else {})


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
        fields |= fields.get("uncertainty", {})
        if error := fields.get("error"):
            fields |= {"error": error["code"], "detail": error["detail"]}
        text = io.StringIO()
        # All text is quoted, since some spreadsheets also start a cell at a semicolon.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(_cell(fields.get(column, "")) for column in self.COLUMNS)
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


def _cell(value: str | float | bool | list[str]) -> str | float:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return value
    text = printable(value if isinstance(value, str) else "|".join(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
