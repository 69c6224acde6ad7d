"""`demur decisions`: finds decisions in a record, and lists them or reports on them."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    DirectoryPath,
    Field,
    model_validator,
)

from demur.commands.output import (
    Columns,
    FormatName,
    confidence_cell,
    csv_line,
    emit,
    json_line,
    start_format,
)
from demur.decisions.record import time_text
from demur.decisions.search import Entry, Query, RecordReader, Verdict
from demur.errors import RecordError
from demur.images.files import as_text
from demur.options import Positional
from demur.terminal import run_command, say, write

COLUMNS = (
    "time", "part", "verdict", "label", "confidence", "ood", "defer", "reasons", "error",
    "model_name", "model", "sha256", "source", "request_id", "capture_id", "truth", "limits",
)  # fmt: skip

INCOMPLETE = 3  # The exit status when a file cannot be read.

Row = tuple[Entry, str | None]  # With its true label, if that is known.

_UNITS = {"m": "minutes", "h": "hours", "d": "days"}
_STYLES = {"passed": "", "rejected": "magenta", "deferred": "yellow", "refused": "red"}


def _moment(text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+)([mhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            "give a time such as 2027-01-31 or 2027-01-31T06:00, or one ago, as in 30m, 8h or 7d"
        ) from None


Moment = Annotated[datetime, BeforeValidator(_moment)]
Name = Annotated[str, BeforeValidator(as_text)]


class DecisionsOptions(BaseModel):
    """Find decisions in a record. They are listed with the oldest first."""

    record: Annotated[Path, Positional] = Field(description="the folder that --record named")
    part: Name | None = Field(None, description="only this part, by its exact id")
    since: Moment | None = Field(
        None, description="from this time: 2027-01-31T06:00 (local unless it has a zone), or 8h ago"
    )
    until: Moment | None = Field(None, description="before this time")
    model: Name | None = Field(None, description="only this model, by its name or its id")
    verdict: Verdict | None = Field(None, description="only this verdict")
    good: Name | None = Field(
        None, description="for a classifier: the class that passes, so that any other is rejected"
    )
    format: FormatName | None = Field(
        None, description="of the output (default: a table on a terminal, else JSON Lines)"
    )
    report: Path | None = Field(None, description="write a shift report to this HTML file instead")
    captures: DirectoryPath | None = Field(
        None, description="the capture folder, for `truth` and a report's pictures and live error"
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.since and self.until and self.since >= self.until:
            raise ValueError("--since must be before --until")
        return self


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur decisions", DecisionsOptions, decisions, argv)


def decisions(options: DecisionsOptions) -> None:
    record = RecordReader(options.record)
    query = Query(
        options.part, options.since, options.until, options.model, options.verdict, options.good
    )
    if not record.has_days():
        raise RecordError(
            f"{as_text(options.record)} is no record: it has no folder such as 2027-01-31."
        )
    if options.good and not options.model and len(names := record.classifiers(query)) > 1:
        raise RecordError(
            f"--good is about one classifier. Add --model, for one of {sorted(names)}."
        )
    _answer(options, record, query)
    if record.unreadable:
        say(*record.unreadable.values(), "Any decisions in that are missing here.")
        sys.exit(INCOMPLETE)


def _answer(options: DecisionsOptions, record: RecordReader, query: Query) -> None:
    if options.report:
        from demur.decisions.report import render_report  # It loads scipy, and a search need not.

        write(options.report, render_report(record, query, options.captures))
        say(f"Wrote {as_text(options.report)}.")
        if not options.format:
            return
    form = start_format(options.format)
    found = -(form != "jsonl")  # The header is no decision.
    truth = _truths(options.captures) if options.captures else lambda _: None
    rows = ((entry, truth(entry)) for entry in record.find(query))
    for line in {"table": _table, "csv": _csv, "jsonl": _json_lines}[form](rows):
        emit(line)
        found += 1
    if not found:
        say(f"No such decision is in {as_text(options.record)}.")


def _truths(captures: Path) -> Callable[[Entry], str | None]:
    """Gives the label that feedback gave a decision, by its capture or by its part."""
    from demur.data.captures import uncaptured_id
    from demur.data.reviewed import read_verdicts  # A plain search need not load these.
    from demur.data.served import folder_of_model

    folder_of = cache(partial(folder_of_model, captures))

    @cache
    def labels(folder: Path) -> dict[str | None, str]:
        verdicts = read_verdicts(folder)
        return {each.id: each.verdict.name for each in verdicts if each.state != "skipped"}

    def truth(entry: Entry) -> str | None:
        time, _, decision = entry
        given = labels(folder_of(model.name, model.id)) if (model := decision.model) else {}
        by_part = uncaptured_id(time, decision.part, decision.sha256)
        return given.get(by_part) or given.get(decision.capture_id)

    return truth


def _fields(row: Row) -> dict[str, Any]:
    (time, verdict, decision), truth = row
    name, model_id, _, limits = decision.model or [None] * 4
    fields = decision._asdict() | {
        "time": time_text(time),
        "verdict": verdict,
        "reasons": decision.reasons.split("|") if decision.reasons else [],
        "model_name": name,
        "model": model_id,
        "truth": truth,
        "limits": limits,
    }
    return {column: fields[column] for column in COLUMNS}


def _json_lines(entries: Iterable[Row]) -> Iterator[str]:
    for fields in map(_fields, entries):
        yield json_line(fields | {"limits": json.loads(fields["limits"] or "null")})


def _csv(entries: Iterable[Row]) -> Iterator[str]:
    yield ",".join(COLUMNS) + "\n"
    yield from (csv_line(_fields(entry).values()) for entry in entries)


def _table(entries: Iterable[Row]) -> Iterator[str]:
    columns = Columns((19, 8, 12, 10, 19, 20))
    yield columns.row(["Time", "Verdict", "Label", "Confidence", "Why", "Model"], "Part", "bold")
    for (time, verdict, decision), truth in entries:
        cells = [
            f"{time.astimezone():%Y-%m-%d %H:%M:%S}",
            verdict,
            decision.label or "",
            confidence_cell(decision.confidence),
            decision.error or (decision.reasons or "").replace("|", ", "),
            decision.model.id if decision.model else "",
        ]
        part = (decision.part or "") + (f" (really {truth})" if truth else "")
        yield columns.row(cells, part, _STYLES[verdict])
