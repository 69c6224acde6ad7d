"""The capture folder: what its files are called, and what their names say of an image."""

import json
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, SecretStr, model_validator

from demur.promises.evidence import Origin

Purpose = Literal["audit", "deferred"]
CaptureOutcome = Literal["kept", "quota", "backlog", "error"]

CAPTURE_ID = re.compile(r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{12}")
DATABASE = "labels.sqlite"

# File managers add " copy" or " (2)" to a name that is taken.
_PURPOSE = re.compile(r"\.(audit|deferred)\b[^.]*\.\w+$")


class DatabaseOptions(BaseModel):
    review_database: SecretStr | None = Field(
        None,
        description=f"a postgresql:// URL for the labels (default: {DATABASE} beside the captures)",
    )

    @model_validator(mode="after")
    def _is_postgresql(self) -> Self:
        """Not as the field's own check, whose message would show the password."""
        if self.database_url and not re.match(r"postgres(ql)?(\+\w+)?://", self.database_url):
            raise ValueError("--review-database takes a URL that starts with postgresql://")
        return self

    @property
    def database_url(self) -> str | None:
        return self.review_database.get_secret_value().strip() if self.review_database else None


def is_capture_folder(path: Path) -> bool:
    return (path / DATABASE).exists() or (path / ".audit.lock").exists()


def capture_name(stem: str, purpose: Purpose, extension: str) -> str:
    """The name says why an image was kept, since it survives being sorted into a class folder.

    `STEM.audit.jpg` is a random draw from all traffic. `STEM.deferred.jpg` was picked as hard.
    """
    return f"{stem}.{purpose}.{extension}"


def capture_origin(path: Path) -> Origin | None:
    return Origin[found[1].upper()] if (found := _PURPOSE.search(path.name)) else None


def capture_time(path: Path) -> float:
    """From its record; to the second, from its name, if it was moved away from that; or else 0."""
    if found := CAPTURE_ID.search(path.name):
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(path.with_suffix(".json").read_bytes())
            return datetime.fromisoformat(record["time"]).timestamp()
        with suppress(ValueError):
            return datetime.fromisoformat(found[0][:16]).timestamp()
    return 0
