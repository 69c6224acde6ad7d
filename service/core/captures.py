"""How a captured image says why it was kept.

It is in the file's name, which survives being sorted into a class folder: `STEM.audit.jpg` is a
random draw from all traffic, and `STEM.deferred.jpg` was picked for being hard.
"""

import re
from pathlib import Path
from typing import Literal

Purpose = Literal["audit", "deferred"]
Outcome = Literal["kept", "quota", "backlog", "error"]

# File managers add " copy" or " (2)" to a name that is taken.
_DEFERRED = re.compile(r"\.deferred\b[^.]*\.\w+$")


def capture_name(stem: str, purpose: Purpose, extension: str) -> str:
    return f"{stem}.{purpose}.{extension}"


def was_deferred(path: Path) -> bool:
    return bool(_DEFERRED.search(path.name))
