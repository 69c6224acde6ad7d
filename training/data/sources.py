"""Reads whatever `--data` names."""

from pathlib import Path

from training.cache import Cache
from training.data.arrays import read_npz
from training.data.published import NAMES, read_published
from training.data.samples import Dataset
from training.errors import DataError


def load_dataset(spec: str, cache: Cache) -> Dataset:
    path = Path(spec).expanduser()
    if path.is_file():
        return read_npz(path)
    if spec.lower() in NAMES:
        return read_published(spec.lower(), cache.folder / "datasets")
    raise DataError(f"There is no {spec}. --data takes a .npz, or one of {', '.join(NAMES)}.")
