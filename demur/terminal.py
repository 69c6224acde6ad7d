"""Progress bars and remarks, on standard error."""

from collections.abc import Iterable
from typing import TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")

# No markup: file and class names are printed as they are.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    _console.print(message)


def warn(message: str) -> None:
    _console.print(f"Warning: {message}", style="yellow")


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    if not _console.is_terminal:
        say(f"{description}…")
        return items
    return progress.track(items, f"{description:<30}", total, console=_console, transient=True)
