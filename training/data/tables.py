"""A CSV of paths and labels, as people and spreadsheets really save it."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from demur.service.core.errors import DataError
from demur.training.data.files import Entry, Part, class_name, part_named

_DELIMITERS = ",;\t| "
_PROBED_ROWS = 200
_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target")
_MISSING = ("NA", "N/A", "#N/A", "nan", "NaN", "NULL")
_GROUP_HEADERS = ("group", "groupid")
_PART_HEADERS = ("split", "set", "subset", "partition")


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class _Table:
    source: Path
    header: list[str]  # Empty when there is none.
    rows: list[_Row]
    paths: int  # The column of paths.

    def column(self, chosen: str | None, usual: tuple[str, ...]) -> int | None:
        keys = [_key(name) for name in self.header]
        if chosen is not None and _key(chosen) not in keys:
            raise DataError(f"{self.source} has no column {chosen!r}. It has {self.header}.")
        wanted = usual if chosen is None else (_key(chosen),)
        name = next((name for name in wanted if name in keys), None)
        if name is not None and keys.count(name) > 1:
            raise DataError(f"{self.source} has more than one column {name!r}. Rename one.")
        return None if name is None else keys.index(name)


def list_table(
    path: Path, root: Path | None, label_column: str | None, group_column: str | None
) -> list[Entry]:
    """Relative paths start at `root`, by default the table's own folder."""
    root = root or path.parent
    table = _read_table(path, root)
    groups = table.column(group_column, _GROUP_HEADERS)
    parts = table.column(None, _PART_HEADERS)
    labels = table.column(label_column, _LABEL_HEADERS)
    if labels is None:
        labels = _only_other_column(table, taken={table.paths, groups, parts})
    _check_quotes(table, labels)
    return [
        Entry(
            _locate(root, row[table.paths]),
            _label(row[labels]) or None,
            _part(table, row, parts),
            row[groups] or None,
        )
        for row in table.rows
    ]


def _read_table(path: Path, root: Path) -> _Table:
    """The delimiter and the column of paths are those under which the most files exist."""
    text = read_text(path)
    best = (0, 0, ",")
    for delimiter in _DELIMITERS:
        rows = _rows(path, text[:100_000], delimiter)[:_PROBED_ROWS]
        found = Counter(
            column
            for row in rows
            for column, cell in enumerate(row.cells)
            if len(row.cells) > 1 and _exists(root, cell)
        )
        best = max([best, *((n, column, delimiter) for column, n in found.items())], key=_count)
    count, column, delimiter = best
    if not count:
        sample = "".join(text.strip().splitlines()[:2][-1:])[:100]
        raise DataError(
            f"No row of {path} has both the path of a file that exists and a label (one row is "
            f"{sample!r}). Relative paths start at {root}; --image-root changes that."
        )
    rows = _rows(path, text, delimiter)
    first = next(i for i, row in enumerate(rows) if _exists(root, row[column]))
    while first and Path(rows[first - 1][column]).suffix == Path(rows[first][column]).suffix != "":
        first -= 1  # A row whose file is missing is no header.
    titles = [row.cells for row in rows[:first] if sum(map(bool, row.cells)) > 1 and row[column]]
    header = titles[-1] if titles else []
    body = [row for row in rows[first:] if row.cells != header and row[column]]
    _check_widths(path, header, body)
    return _Table(path, header, body, column)


def _count(candidate: tuple[int, int, str]) -> int:
    return candidate[0]


def _rows(path: Path, text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Is a quote open?") from error
    return [row for row in rows if any(row.cells)]


def _check_widths(path: Path, header: list[str], rows: list[_Row]) -> None:
    """A stray delimiter or quote would otherwise change a label without a word."""
    for row in rows:
        if header and any(row.cells[len(header) :]):
            raise DataError(
                f"{path}, line {row.line}: {row.cells} has more cells than the header {header}. "
                "Put quotes around a value that holds the delimiter."
            )


def _check_quotes(table: _Table, labels: int) -> None:
    """A quote that is never closed swallows the rows after it."""
    for row in table.rows:
        for column, cell in enumerate(row.cells):
            if "\n" in cell and (column in (table.paths, labels) or cell.count("\n") > 20):
                raise DataError(
                    f"{table.source}: a value that starts {cell[:30]!r} runs over several lines, "
                    f"to line {row.line}. Is a quote open?"
                )


def _only_other_column(table: _Table, taken: set[int | None]) -> int:
    filled = {column for row in table.rows for column, cell in enumerate(row.cells) if cell}
    unnamed = {column for column, name in enumerate(table.header) if not name}  # As pandas's index.
    others = filled - taken - unnamed
    if len(others) != 1:
        raise DataError(
            f"Cannot tell which column of {table.source} holds the labels: its first row is "
            f"{table.header or table.rows[0].cells}. Head that column `label`, or name it with "
            "--label-column."
        )
    return others.pop()


def _part(table: _Table, row: _Row, column: int | None) -> Part:
    if (part := part_named(row[column] or "train")) is None:
        raise DataError(
            f"{table.source}, line {row.line}: the split {row[column]!r} is not train, val or test."
        )
    return part


def _label(cell: str) -> str:
    """Spreadsheets and pandas turn the label 1 into 1.0 or 1,00."""
    if cell in _MISSING:
        return ""
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return whole[1] if whole else class_name(" ".join(cell.split()))


def _locate(root: Path, cell: str) -> Path:
    """Tries the path as written, then as another system would have spelled it."""
    forward = cell.replace("\\", "/")
    spellings = (cell, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD")))
    paths = [root / spelling for spelling in dict.fromkeys(spellings)]
    return next((path for path in paths if _is_file(path)), paths[0])


def _exists(root: Path, cell: str) -> bool:
    return _is_file(_locate(root, cell))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A cell of prose can be too long for a file name.
        return False


def _key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    text = _decoded(data)
    if "\0" in text:
        raise DataError(f"{path} is not a text file. Save a spreadsheet as CSV; unpack an archive.")
    return text.rstrip("\x1a")


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
