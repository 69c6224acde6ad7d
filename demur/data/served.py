"""The bundles that a capture folder was served with, as the service notes them there.

They tell whose captures the folder holds, and give a shift report the live error.
"""

import hashlib
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, JsonValue

from demur.data.captures import is_capture_folder

if TYPE_CHECKING:  # The supervisor reads these notes, and does without scipy.
    from demur.inference.predictor import Predictor

_FOLDER = ".served"


class ServedBundle(BaseModel):
    key: str  # Its name under `--models`, or empty if it was served alone.
    model: str  # Its id, with the rates in force.
    bundle: str  # Its id, under any rates.
    classes: list[str]
    time: datetime  # Of this note.
    live: JsonValue  # As in `/model`, under review.

    @classmethod
    def of(cls, key: str, predictor: "Predictor", live: JsonValue = None) -> Self:
        return cls(
            key=key,
            model=predictor.id,
            bundle=predictor.bundle_id,
            classes=predictor.manifest.classes,
            time=datetime.now(UTC),
            live=live,
        )

    @property
    def name(self) -> str:
        """Under which its decisions are recorded."""
        return self.key or self.model.rpartition("@")[0]

    def save(self, folder: Path) -> None:
        digest = hashlib.sha256(f"{self.key}/{self.model}".encode()).hexdigest()
        file = folder / _FOLDER / f"{digest[:16]}.json"
        file.parent.mkdir(exist_ok=True)
        partial = file.with_suffix(f".{secrets.token_hex(4)}")
        try:
            partial.write_text(self.model_dump_json(), "utf-8")
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def save_if_new(self, folder: Path) -> None:
        """An earlier note may have the live error. A disk that fails shows at the first capture."""
        if (self.key, self.model) not in ((n.key, n.model) for n in served_bundles(folder)):
            with suppress(OSError):
                self.save(folder)


def served_bundles(folder: Path) -> list[ServedBundle]:
    """The latest last."""
    found = []
    for file in (folder / _FOLDER).glob("*.json"):
        with suppress(OSError, ValueError):
            found.append(ServedBundle.model_validate_json(file.read_bytes()))
    return sorted(found, key=lambda each: each.time)


def model_captures(folder: Path) -> dict[Path, list[ServedBundle]]:
    """The capture folders in it that `--models` has served, each with its notes."""
    found = {
        each.parent: served_bundles(each.parent) for each in sorted(folder.glob(f"*/{_FOLDER}"))
    }
    return {each: notes for each, notes in found.items() if any(note.key for note in notes)}


def folder_of_model(captures: Path, name: str, model: str) -> Path:
    """For a recorded decision, which may be from before its folder moved under `--models`."""
    if is_capture_folder(captures / name):
        return captures / name
    for folder, notes in model_captures(captures).items():
        if any(note.model == model and not note.key for note in notes):
            return folder
    return captures
