"""Where an evaluation's files go: never into a bundle, whose checksums cover its own report."""

import os
import re
from pathlib import Path

from service.core.bundle import GRAPH, MANIFEST, REPORT
from service.core.errors import DemurError
from training.evaluation.options import EvaluateOptions


def destinations(options: EvaluateOptions) -> tuple[Path, Path]:
    """Of the JSON and of the page, checked before any long work."""
    name = f"{options.model.resolve().name}-{Path(options.data).resolve().stem}"
    json_file = options.json_file or Path("reports", re.sub(r"[^\w.-]+", "-", name), "report.json")
    _check(json_file, "--json")
    html_file = options.html or json_file.with_name(REPORT)
    _check(html_file, "--html")
    if json_file.resolve() == html_file.resolve():
        raise DemurError(f"The JSON and the page would both be {json_file}. Choose another --json.")
    return json_file, html_file


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    except OSError as error:
        raise DemurError(f"Cannot write {path}: {error.strerror}.") from error


def _check(path: Path, flag: str) -> None:
    target = path.resolve()
    for folder in target.parents:
        if (folder / MANIFEST).exists() and (folder / GRAPH).exists():
            raise DemurError(
                f"{path} would lie in the bundle {folder}, and a bundle is never changed. "
                f"Choose another {flag}."
            )
    if target.is_dir():
        raise DemurError(f"{path} is a folder, and {flag} names a file.")
    nearest = next(each for each in (target, *target.parents) if each.exists())
    if not (os.access(nearest, os.W_OK) and (nearest == target or nearest.is_dir())):
        raise DemurError(f"Cannot write {path}: you may not write to {nearest}. See {flag}.")
