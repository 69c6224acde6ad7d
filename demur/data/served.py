"""The bundles that a capture folder was reviewed under, as the service notes them there.

They tell whose labels the folder holds, and give a shift report the live error.
"""

import hashlib
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, JsonValue

from demur.data.captures import is_capture_folder, model_captures

_FOLDER = ".served"


class ServedBundle(BaseModel):
    name: str  # Under which it was served.
    model: str  # Its id, with the rates in force.
    bundle: str  # Its id, under any rates.
    classes: list[str]
    time: datetime  # Of this note.
    live: JsonValue  # As in `/model`. The supervisor reads these notes, and does without scipy.

    def save(self, folder: Path) -> None:
        digest = hashlib.sha256(f"{self.name}/{self.model}".encode()).hexdigest()
        file = folder / _FOLDER / f"{digest[:16]}.json"
        file.parent.mkdir(exist_ok=True)
        partial = file.with_suffix(f".{secrets.token_hex(4)}")
        try:
            partial.write_text(self.model_dump_json(), "utf-8")
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def served_bundles(folder: Path) -> list[ServedBundle]:
    """The latest last."""
    found = []
    for file in (folder / _FOLDER).glob("*.json"):
        with suppress(OSError, ValueError):
            found.append(ServedBundle.model_validate_json(file.read_bytes()))
    return sorted(found, key=lambda each: each.time)


def folder_of_model(captures: Path, name: str, model: str) -> Path:
    """For a recorded decision. Under `--models`, each has its own, which may have moved there."""
    if is_capture_folder(captures / name):
        return captures / name
    moved = (f for f in model_captures(captures) if model in (s.model for s in served_bundles(f)))
    return next(moved, captures)
