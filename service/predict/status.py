"""What standard error shows: the progress bar, the bad files and the totals."""

import sys
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.text import Text

from service.core.errors import DemurError
from service.core.names import as_text, printable
from service.predict.formats import Result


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
