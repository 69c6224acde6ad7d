"""What `demur predict` found for one file: as a line of its output, and for the record."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from demur.commands.output import (
    Columns,
    FormatName,
    confidence_cell,
    csv_line,
    json_line,
    start_format,
)
from demur.commands.watch import source_of
from demur.decisions.record import Decision, Model, time_text
from demur.errors import InferenceError, InputError
from demur.images.files import as_text, printable
from demur.inference.answers import Answer

_WIDEST_LABEL = 30


@dataclass(frozen=True)
class Result:
    path: Path
    outcome: Answer | InputError | InferenceError
    sha256: str | None = None
    stamp: str | None = None  # Of a watched file.
    is_cut_short: bool = False
    time: datetime | None = None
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
        if self.time:
            fields["time"] = time_text(self.time)
        written = {"copy": self.copy, "drawing": self.drawing}
        return fields | {name: as_text(path) for name, path in written.items() if path}

    def decision(self, model: Model) -> Decision:
        origin = {
            "part": as_text(self.path.name),
            "source": source_of(self.path),
            "sha256": self.sha256,
            "stamp": self.stamp,
        }
        if isinstance(self.outcome, Answer):
            return Decision.of(self.outcome, model, **origin)
        return Decision(model, error=self.outcome.code, **origin)  # type: ignore[arg-type]


class JsonLines:
    header = ""

    def line(self, result: Result) -> str:
        return json_line(result.fields())


class Csv:
    COLUMNS = (
        "path", "label", "index", "confidence", "defer", "reasons", "prediction_set", "ood",
        "ood_score", "ood_p_value", "total", "mean_entropy", "mean_kl", "variance", "model",
        "copy", "error", "detail",
    )  # fmt: skip

    def __init__(self, timed: bool) -> None:
        self._columns = [*self.COLUMNS, *["time"] * timed]
        self.header = ",".join(self._columns) + "\n"

    def line(self, result: Result) -> str:
        fields = result.fields()
        fields |= fields.get("uncertainty") or {}
        if error := fields.get("error"):
            fields |= {"error": error["code"], "detail": error["detail"]}
        return csv_line(map(fields.get, self._columns))


class Table:
    """The path comes last, so that the widths are known before the first file is."""

    def __init__(self, classes: Sequence[str]) -> None:
        widest = max(cell_len(printable(name)) for name in [*classes, "Label"])
        self._row = Columns((7, min(widest, _WIDEST_LABEL), 10, 19)).row
        self.header = self._row(["Verdict", "Label", "Confidence", "Why"], "Path", "bold")

    def line(self, result: Result) -> str:
        outcome, path = result.outcome, as_text(result.path)
        if not isinstance(outcome, Answer):
            return self._row(["error", "", "", outcome.code], f"{path}: {outcome}", "red")
        verdict, style = ("defer", "yellow") if outcome.defer else ("accept", "")
        why, confidence = ", ".join(outcome.reasons), confidence_cell(outcome.confidence)
        return self._row([verdict, outcome.label, confidence, why], path, style)


def choose_format(
    name: FormatName | None, classes: Sequence[str], timed: bool
) -> Table | JsonLines | Csv:
    name = start_format(name)
    return Csv(timed) if name == "csv" else Table(classes) if name == "table" else JsonLines()
