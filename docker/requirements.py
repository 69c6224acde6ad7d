"""Prints what the `cpu` or the `cuda` image installs, from pyproject.toml."""

import sys
import tomllib
from pathlib import Path


def requirements(target: str) -> list[str]:
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    common = [*project["dependencies"], *extras["postgres"]]
    if target == "cuda":
        return [*common, *extras["cuda"]]
    # The GPU wheel runs on a CPU too, but is many times the size.
    return [line.replace("onnxruntime-gpu", "onnxruntime") for line in common]


if __name__ == "__main__":
    print(*requirements(sys.argv[1]), sep="\n")
