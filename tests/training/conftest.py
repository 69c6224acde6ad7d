from dataclasses import replace

import numpy as np
import pytest

from demur.service.core.bundle import write_bundle
from demur.training.cache import Cache
from demur.training.data.sources import load_dataset
from demur.training.evaluation import assessment, intervals
from demur.training.options import DataOptions


@pytest.fixture
def cache(tmp_path_factory):
    return Cache(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def load(cache):
    return lambda data, **options: load_dataset(DataOptions(data=str(data), **options), cache)


@pytest.fixture(scope="session")
def write_variant(bundle):
    """The shipped bundle with another manifest, or other extras."""

    def write_variant(folder, extras=None, **changes):
        manifest = bundle.manifest.model_copy(update=changes)
        write_bundle(folder, replace(bundle, manifest=manifest), extras or {})
        return folder

    return write_variant


@pytest.fixture(scope="session")
def data(digits, tmp_path_factory):
    """300 digits, of which the first three are labelled wrongly."""
    path, labels = tmp_path_factory.mktemp("data") / "digits.npz", digits[1][:300].copy()
    labels[:3] = (labels[:3] + 1) % 10
    np.savez(path, x=digits[0][:300], y=labels)
    return path


@pytest.fixture(scope="module")
def _quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intervals, "RESAMPLES", 40)
        patch.setattr(assessment, "side_experiment_size", lambda rule: 30)
        yield
