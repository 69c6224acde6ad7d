"""How a command speaks: results on standard output; progress, remarks and errors beside it."""

import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table

from demur.errors import DemurError
from demur.images.decoding import configure_decoders
from demur.images.files import printable
from demur.options import Options, parse_flags

Item = TypeVar("Item")

# No markup: file and class names are printed as they are.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def run_command(
    name: str, model: type[Options], action: Callable[[Options], object], argv: Sequence[str] | None
) -> None:
    """Call `action` with the parsed flags. The user's own mistakes end in one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every class name.
        sys.stdout.reconfigure(errors="replace")
    configure_decoders()
    try:
        action(parse_flags(name, model, argv))
    except DemurError as error:
        sys.exit(f"{name}: {error}")
    except MemoryError:
        sys.exit(f"{name}: out of memory. Give it more, or fewer or smaller images.")
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        sys.exit(130)


def show(*results: str | Table) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for each in results:
        console.print(
            each if isinstance(each, Table) else printable(each), soft_wrap=isinstance(each, str)
        )


def new_table(subject: str, *columns: str) -> Table:
    table = Table(subject, box=box.SIMPLE_HEAD)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    except OSError as error:
        raise DemurError(f"Cannot write {path}: {error.strerror}.") from error


def say(*messages: str) -> None:
    for message in messages:
        _console.print(message)


def warn(message: str) -> None:
    _console.print(f"Warning: {message}", style="yellow")


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    if not _console.is_terminal:
        say(f"{description}…")
        return items
    return progress.track(items, f"{description:<30}", total, console=_console, transient=True)
