"""A CSV or JSON file as rows under a header, with the column that names the image files."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from demur.data.locator import Locator, Match
from demur.data.samples import MAX_IMAGES
from demur.data.text import read_text
from demur.errors import DataError

_DELIMITERS = ",;\t| "
_PROBED_ROWS = 200
_PATH_HEADER = re.compile(r"(image|img|photo|file)?(file|path|name|filename|filepath|url|id)?")


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # In a JSON list, the number of its item.
    cells: list[str]

    def __getitem__(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    source: Path
    header: list[str]  # Empty when there is none.
    rows: list[Row]
    paths: int  # The column of paths.
    match: Match

    @property
    def keys(self) -> list[str]:
        return list(map(header_key, self.header))

    def column(self, chosen: str | None, usual: tuple[str, ...]) -> int | None:
        keys = self.keys
        if chosen is not None and header_key(chosen) not in keys:
            raise DataError(f"{self.source} has no column {chosen!r}. It has {self.header}.")
        wanted = usual if chosen is None else (header_key(chosen),)
        name = next((name for name in wanted if name in keys), None)
        if name is not None and keys.count(name) > 1:
            raise DataError(f"{self.source} has more than one column {name!r}. Rename one.")
        return None if name is None else keys.index(name)


def header_key(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def read_table(path: Path, files: Locator, encoding: str | None, chosen: str | None) -> Table:
    """The delimiter and the column of paths are those under which the most files exist."""
    text, suffix = read_text(path, encoding), path.suffix.lower()
    if suffix != ".json" and max(text.count("\n"), text.count("\r")) > MAX_IMAGES:
        raise DataError(f"{path} has more than {MAX_IMAGES:,} rows. Give a sample of them.")
    if suffix in (".json", ".jsonl", ".ndjson"):
        rows = _json_rows(path, text)
        _, columns, match = _find_paths(path, {"": rows[1 : _PROBED_ROWS + 1]}, files)
        return Table(path, rows[0].cells, rows[1:], _one_of(path, columns, rows[0], chosen), match)

    start = text[:100_000]
    probes = {
        each: list(islice(_csv_rows(path, start, each), _PROBED_ROWS)) for each in _DELIMITERS
    }
    delimiter, columns, match = _find_paths(path, probes, files)
    rows = list(_csv_rows(path, text, delimiter))
    header, body = _header_and_body(rows, columns[0], files, match)
    column = _one_of(path, columns, header, chosen)
    body = [row for row in body if row.cells != header.cells and row[column]]
    _check_widths(path, header.cells, body)
    return Table(path, header.cells, body, column, match)


def _find_paths(
    path: Path, probes: Mapping[str, list[Row]], files: Locator
) -> tuple[str, list[int], Match]:
    """The best of the ways to cut the first rows, and its columns that name most of its files."""

    def search(names_a_file: Callable[[str], object]) -> tuple[str, list[int]] | None:
        found: defaultdict[str, defaultdict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for way, rows in probes.items():
            for row in (row for row in rows if len(row.cells) > 1):
                for column, cell in enumerate(row.cells):
                    if cell and names_a_file(cell):
                        found[way][column].add(cell)
        if not found:
            return None
        way = max(found, key=lambda way: max(map(len, found[way].values())))
        counts = {column: len(cells) for column, cells in found[way].items()}
        leading = [column for column in counts if counts[column] > 0.9 * max(counts.values())]
        return way, sorted(leading, key=lambda column: (-counts[column], column))

    if best := search(files.as_written):
        return *best, Match.PATH
    for match in Match:
        if best := search(lambda cell, match=match: files.candidates(cell, match)):  # type: ignore[misc]
            return *best, match
    raise _no_files(path, next(iter(probes.values())), files)


def _no_files(path: Path, rows: list[Row], files: Locator) -> DataError:
    cells = [cell for row in rows[:5] for cell in row.cells]
    if any(map(files.as_written, filter(None, cells))):
        return DataError(f"{path} lists files, and no labels. Add a column of labels beside them.")
    remedy = f"Files are looked for in and below {files.root}; --image-root changes that."
    if namesake := next(filter(None, map(files.namesake, cells)), None):
        remedy = f"There is a {namesake}: if that is meant, give --image-root {namesake.parent}."
    elif any("://" in cell for cell in cells):
        remedy = f"Demur downloads no images. {remedy}"
    sample = ",".join(rows[:2][-1].cells)[:100] if rows else ""
    return DataError(
        f"No row of {path} has both the path of a file that exists and a label (one row is "
        f"{sample!r}). {remedy}"
    )


def _one_of(path: Path, columns: list[int], header: Row, chosen: str | None) -> int:
    """A table may name each image's mask too, and a row number may be some file's name."""
    keys = list(map(header_key, header.cells))
    if chosen is not None:
        if header_key(chosen) not in keys:
            raise DataError(f"{path} has no column {chosen!r}. It has {header.cells}.")
        return keys.index(header_key(chosen))
    usual = [c for c in columns if header[c] and _PATH_HEADER.fullmatch(header_key(header[c]))]
    if len(columns) > 1 and not usual:
        names = [header[column] or column + 1 for column in columns]
        raise DataError(
            f"The columns {names} of {path} all name files. Head the images' column `path`, or "
            "name it with --path-column."
        )
    return min(usual or columns, key=lambda column: header_key(header[column]) == "id")


def _csv_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(reader.line_num, stripped)
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Is a quote open?") from error


def _header_and_body(
    rows: list[Row], column: int, files: Locator, match: Match
) -> tuple[Row, list[Row]]:
    """Titles may stand above the header, and a row whose file is missing is no header."""
    first = next(i for i, row in enumerate(rows) if files.candidates(row[column], match))
    while first and Path(rows[first - 1][column]).suffix == Path(rows[first][column]).suffix != "":
        first -= 1
    above = [i for i in range(first) if rows[i][column] and sum(map(bool, rows[i].cells)) > 1]
    named = [i for i in above if _PATH_HEADER.fullmatch(header_key(rows[i][column]))]
    if named and match >= Match.PATH_WITHOUT_EXTENSION:
        return rows[named[-1]], rows[named[-1] + 1 :]
    return rows[above[-1]] if above else Row(0, []), rows[first:]


def _check_widths(path: Path, header: list[str], rows: list[Row]) -> None:
    """A stray delimiter or quote would otherwise change a label without a word."""
    for row in rows:
        if header and any(row.cells[len(header) :]):
            raise DataError(
                f"{path}, line {row.line}: {row.cells} has more cells than the header {header}. "
                "Put quotes around a value that holds the delimiter."
            )


def _json_rows(path: Path, text: str) -> list[Row]:
    """The header, and then a row for each record."""
    records = [flat for record in _records(path, text) for flat in _flattened(record)]
    header = list(dict.fromkeys(key for record in records for key in record))
    cells = ([_cell(record.get(key)) for key in header] for record in records)
    return [Row(number, each) for number, each in enumerate([header, *cells])]


def _records(path: Path, text: str) -> list[dict[str, Any]]:
    """From a list, from JSON Lines, or from one map of files to labels. Numbers stay as written."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
    values, content, blank = [], re.compile(r"\S"), 0
    try:
        while start := content.search(text, blank):
            value, blank = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON or JSON Lines: {error}.") from error
    match values:
        case [{"images": list(), "annotations": list()}]:
            raise DataError(f"{path} is a COCO file, which labels boxes. Give one label an image.")
        case [list(records)]:
            values = records
        case [dict(whole)] if len(lists := [v for v in whole.values() if _is_table(v)]) == 1:
            values = lists[0]
        case [dict(labels)] if path.suffix.lower() == ".json":
            values = [{"path": name, "label": label} for name, label in labels.items()]
    if not _is_table(values):
        raise DataError(f"{path} is not a list of objects, each with an image's path and label.")
    if len(values) > MAX_IMAGES:
        raise DataError(f"{path} has more than {MAX_IMAGES:,} rows. Give a sample of them.")
    return values


def _is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _flattened(record: dict[str, Any]) -> list[dict[str, Any]]:
    """A Label Studio task gives a row for each annotation, as in that tool's own CSV."""
    match record:
        case {"data": dict(data), "annotations": list(annotations)}:
            rows = [
                data | {"annotation_id": ""} | each for each in map(_choices, annotations) if each
            ]
            return rows or [data]
    return [record]


def _choices(annotation: object) -> dict[str, Any]:
    choices = {}
    match annotation:
        case {"result": list(results), **rest} if not rest.get("was_cancelled"):
            for result in results:
                match result:
                    case {"from_name": str(name), "value": {"choices": chosen}}:
                        choices[name] = chosen
    return choices


def _cell(value: object) -> str:
    match value:
        case None | []:
            return ""
        case [only] | {"choices": only}:
            return _cell(only)
        case str():
            return value.strip()
    return json.dumps(value, ensure_ascii=False)
