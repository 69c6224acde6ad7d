"""The bundles that a capture folder was reviewed under, as the service notes them there.

They tell whose labels the folder holds, and give a shift report the live error.
"""

import hashlib
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, JsonValue

_FOLDER = ".served"


class ServedBundle(BaseModel):
    name: str  # Under which it was served.
    model: str  # Its id, with the rates in force.
    bundle: str  # Its id, under any rates.
    classes: list[str]
    time: datetime  # Of this note.
    live: JsonValue  # As in `/model`. The supervisor reads these notes, and does without scipy.

    def save(self, folder: Path) -> None:
        file = folder / _FOLDER / f"{hashlib.sha256(self.model.encode()).hexdigest()[:16]}.json"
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
