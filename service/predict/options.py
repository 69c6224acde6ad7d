"""Every setting of `demur predict`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from service.core.flags import Positional
from service.settings import ModelSettings

FormatName = Literal["table", "jsonl", "csv"]


class PredictOptions(ModelSettings):
    """Answer image files with no server. The exit status is 3 when some of them were bad."""

    paths: Annotated[list[Path], Positional] = Field(
        description="image files, and folders to search for them"
    )
    format: FormatName | None = Field(
        None, description="(default: a table on a terminal, else JSON Lines)"
    )
    review: Path | None = Field(None, description="copy the deferred images into this folder")
    top_k: PositiveInt | None = Field(
        None, description="in JSON Lines, keep only so many classes' probabilities"
    )
    members: bool = Field(False, description="in JSON Lines, add each member's probabilities")
