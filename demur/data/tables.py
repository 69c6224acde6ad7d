"""A table of paths and labels, as people and their tools really save it: what its columns mean."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from demur.data.files import Entry, Part, class_name, part_named
from demur.data.locator import Locator
from demur.data.options import DataOptions
from demur.data.table_files import Row, Table, header_key, read_table
from demur.errors import DataError
from demur.terminal import say, warn

_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "choice")
_MISSING = ("NA", "N/A", "#N/A", "nan", "NaN", "NULL")
_SEVERAL = re.compile(r"""(\{"choices": *)?\[(["'{].*["'}]|[\d.]+), *\S.*\]\}?""")
_GROUP_HEADERS = ("group", "groupid")
_PART_HEADERS = ("split", "set", "subset", "partition")
_PARTS = "train, val or test"
_LIKE_A_SPLIT = re.compile(r".*(split|fold$).*|(is)?(train|val|test)(ing|id|idation)?(image|set)?")
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no", "")
_LABEL_STUDIOS_OWN = (
    "id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement",
)  # fmt: skip


def list_table(path: Path, options: DataOptions) -> list[Entry]:
    """Relative paths start at `image_root`, by default the table's own folder."""
    files = Locator(options.image_root or path.parent)
    table = read_table(path, files, options.encoding, options.path_column)
    groups = table.column(options.group_column, _GROUP_HEADERS)
    labels = table.column(options.label_column, _LABEL_HEADERS)
    parts = _split_column(table, options.split_column, taken={table.paths, groups, labels})
    label_of = _labeller(table, labels, taken={table.paths, groups, parts})
    entries = [
        Entry(file, label_of(row) or None, _part(table, row, parts), row[groups] or None)
        for row, file in zip(table.rows, _files(table, files), strict=True)
    ]
    if joined := next((entry.label for entry in entries if "|" in (entry.label or "")), None):
        warn(f"{joined!r} in {table.source} looks like several labels, and is read as one class.")
    return entries if parts is not None else _split_by_folders(entries)


def _split_by_folders(entries: list[Entry]) -> list[Entry]:
    """If every path leads through a train, val or test folder that is not its class's."""
    places = {(entry.path.parent, entry.label) for entry in entries}
    times = Counter(name for folder, _ in places for name in set(folder.parts))
    parts: dict[tuple[Path, str | None], Part] = {}
    for folder, label in places:
        own = (name for name in folder.parts if times[name] < len(places) and name != label)
        if not (part := next(filter(None, map(part_named, own)), None)):
            return entries
        parts[folder, label] = part
    if len(set(parts.values())) < 2:
        return entries
    say("Taking the split from the folders in the table's paths.")
    return [replace(entry, part=parts[entry.path.parent, entry.label]) for entry in entries]


def _files(table: Table, files: Locator) -> list[Path]:
    _check_quotes(table, table.paths)
    cells = [row[table.paths] for row in table.rows]
    found = [files.locate(cell, table.match) for cell in cells]
    if not table.match:
        return found
    first: dict[Path, str] = {}
    for cell, file in zip(cells, found, strict=True):
        if (other := first.setdefault(file, cell)) != cell:
            raise DataError(
                f"{table.source}: both {other!r} and {cell!r} would be {file}. Give the folder "
                "that holds all the images as --image-root."
            )
    for file, cell in first.items():
        if file != files.root / cell:
            say(f"The table's {cell!r} is taken to be {file}, and the others likewise.")
            break
    return found


def _filled_columns(table: Table) -> set[int]:
    """Without pandas's unnamed index, and what Label Studio notes of each annotation."""
    filled = {column for row in table.rows for column, cell in enumerate(row.cells) if cell}
    notes = _LABEL_STUDIOS_OWN if "annotationid" in table.keys else ()
    return filled - {
        column
        for column, name in enumerate(table.header)
        if name in ("", "Unnamed: 0") or header_key(name) in notes
    }


def _split_column(table: Table, chosen: str | None, taken: set[int | None]) -> int | None:
    """By its header, else by its values. Missing it would put training images to the test."""
    if (column := table.column(chosen, _PART_HEADERS)) is not None:
        return column
    others = sorted(_filled_columns(table) - taken)
    found = [column for column in others if _holds_parts(table, column)]
    if len(found) > 1:
        raise DataError(
            f"The columns {[_name(table, column) for column in found]} of {table.source} all look "
            "like a split. Name one with --split-column."
        )
    if found and (len(others) > 1 or table.header):
        say(f"Taking the split from the column {_name(table, found[0])!r}.")
        return found[0]
    for name in (_name(table, column) for column in others):
        if _LIKE_A_SPLIT.fullmatch(header_key(name)):
            warn(f"the column {name!r} is not read. To make it the split, fill it with {_PARTS}.")
    return None


def _holds_parts(table: Table, column: int) -> bool:
    values = [row[column] for row in table.rows]
    distinct = set(values)
    if _name(table, column).lower().startswith("is") and _flagged_part(table, column):
        return all(_truth(value) is not None for value in distinct)
    parts = {value: part for value in distinct if (part := part_named(value))}
    return len(set(parts.values())) > 1 and 2 * sum(v in parts for v in values) > len(values)


def _flagged_part(table: Table, column: int) -> Part | None:
    """The part that a header such as `is_valid` marks."""
    return part_named(header_key(_name(table, column)).removeprefix("is").removesuffix("image"))


def _part(table: Table, row: Row, column: int | None) -> Part:
    if column is None:
        return "train"
    cell = row[column]
    if (truth := _truth(cell)) is not None and (flagged := _flagged_part(table, column)):
        return flagged if truth else "test" if flagged == "train" else "train"
    if (part := part_named(cell if cell.lower() not in ("", "unassigned") else "train")) is None:
        raise DataError(
            f"{table.source}, line {row.line}: the split {cell!r} is none that Demur knows. Fill "
            f"the column {_name(table, column)!r} with {_PARTS}, or remove it."
        )
    return part


def _labeller(table: Table, column: int | None, taken: set[int | None]) -> Callable[[Row], str]:
    others = sorted(_filled_columns(table) - taken)
    if column is None and len(others) == 1:
        column = others[0]
    if column is None:
        if _is_one_hot(table, others):
            return lambda row: _hot_label(table, row, others)
        raise DataError(
            f"Cannot tell which column of {table.source} holds the labels: its first row is "
            f"{table.header or table.rows[0].cells}. Head that column `label`, or name it with "
            "--label-column."
        )
    if _is_one_hot(table, others):
        warn(
            f"{table.source} has a column for each class, and only {_name(table, column)!r} is "
            "read. Leave --label-column out to get them all."
        )
    _check_quotes(table, column)
    return lambda row: _label(table, row, row[column])


def _is_one_hot(table: Table, columns: list[int]) -> bool:
    """Unrelated yes-or-no columns would leave many rows with no class."""
    if len(columns) < 2 or not table.header:
        return False
    marked = 0
    for row in table.rows:
        truths = [_truth(row[column]) for column in columns]
        if None in truths:
            return False
        marked += any(truths)
    return marked > 0.8 * len(table.rows)


def _hot_label(table: Table, row: Row, columns: list[int]) -> str:
    names = [class_name(table.header[column]) for column in columns if _truth(row[column])]
    if len(names) > 1:
        raise _several_labels(table, row, str(names))
    return names[0] if names and names != ["Unlabeled"] else ""  # Roboflow's word for none.


def _label(table: Table, row: Row, cell: str) -> str:
    if _SEVERAL.fullmatch(cell):
        raise _several_labels(table, row, cell[:80])
    return "" if cell in _MISSING else class_name(" ".join(_whole(cell).split()))


def _several_labels(table: Table, row: Row, labels: str) -> DataError:
    return DataError(
        f"{table.source}, line {row.line}: one image has the labels {labels}. Demur needs one "
        "class for each; --label-column names the column that has it."
    )


def _whole(cell: str) -> str:
    """Spreadsheets and pandas turn 1 into 1.0 or 1,00."""
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", cell)
    return whole[1] if whole else cell


def _truth(cell: str) -> bool | None:
    word = _whole(cell).lower()
    return True if word in _YES else False if word in _NO else None


def _name(table: Table, column: int) -> str:
    return table.header[column] if column < len(table.header) else f"number {column + 1}"


def _check_quotes(table: Table, read: int) -> None:
    """A quote that is never closed swallows the rows after it."""
    for row in table.rows:
        for column, cell in enumerate(row.cells):
            if "\n" in cell and (column == read or cell.count("\n") > 20):
                raise DataError(
                    f"{table.source}: a value that starts {cell[:30]!r} runs over several lines, "
                    f"to line {row.line}. Is a quote open?"
                )
