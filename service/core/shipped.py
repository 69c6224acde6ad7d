"""Finds the bundles that come with Demur, in an installed wheel or in a checkout."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from service.core.bundle import MANIFEST

_PACKAGE = Path(__file__).parent.parent


def shipped_bundles(package: Path = _PACKAGE) -> dict[str, Path]:
    """By name. In a checkout they lie among the user's own, and `.gitignore` tells them apart."""
    ignore_file = package.parent / ".gitignore"
    if (package / "models").is_dir() or not ignore_file.is_file():
        folders = sorted(package.glob("models/*"))
    else:
        names = re.findall(r"^!/(models/[\w.-]+)", ignore_file.read_text("utf-8"), re.MULTILINE)
        folders = [package.parent / name for name in names]
    return {folder.name: folder for folder in folders if folder.is_dir()}


def locate(model: Path) -> Path:
    """A bare name such as `mnist` is the shipped bundle, unless a bundle of that name is here."""
    shipped = shipped_bundles().get(str(model))
    return shipped if shipped and not (model / MANIFEST).exists() else model.expanduser()


BundlePath = Annotated[Path, AfterValidator(locate)]
