"""File and class names: which may be images, and how to show any of them safely."""

import os
import unicodedata

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_NOTES = (".txt", ".md", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".yml", ".xmp", ".aae", ".py")
_JOINERS = "\u200c\u200d"  # Invisible, but part of Persian words and of emoji.


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def may_be_image(name: str) -> bool:
    """Extensions are often wrong or missing, so only notes and clutter are ruled out by name."""
    return not is_clutter(name) and not name.lower().endswith(_NOTES)


def as_text(path: str | os.PathLike[str]) -> str:
    r"""A path as valid Unicode. A byte that is not UTF-8 is written as in `caf\xe9`."""
    return os.fsencode(path).decode(errors="backslashreplace")


def printable(text: str) -> str:
    """Names come from users, and must not forge a line or steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if _is_harmless(char) else ascii(char)[1:-1] for char in text)


def _is_harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
