"""Fits a bundle. Private to Demur, apart from the `python -m` commands."""

import sys
from importlib.util import find_spec

# `python -m` reaches a command's imports before any of its code could explain their failure.
if "training.fit" in sys.orig_argv and not (find_spec("torch") and find_spec("onnx")):
    sys.exit("demur fit: it needs torch and onnx. They come with: pip install 'demur[train]'")
