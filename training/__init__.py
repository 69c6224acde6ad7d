"""Fits a bundle. Private to Demur, apart from the `python -m` commands."""

import sys
from importlib.util import find_spec

_NEEDS = {
    "training.fit": ("torch", "onnx", "jinja2", "matplotlib", "sklearn"),
    "training.evaluate": ("jinja2", "matplotlib"),
}

# `python -m` reaches a command's imports before any of its code could explain their failure.
if sys.argv[:1] == ["-m"]:
    _command = sys.orig_argv[-len(sys.argv)]
    if _missing := [name for name in _NEEDS.get(_command, ()) if not find_spec(name)]:
        sys.exit(f"{_missing[0]} is not installed. It comes with: pip install 'demur[train]'")
