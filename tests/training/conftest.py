import pytest

from training.cache import Cache
from training.data.sources import DataOptions, load_dataset


@pytest.fixture
def cache(tmp_path_factory):
    return Cache(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def load(cache):
    return lambda data, **options: load_dataset(DataOptions(data=str(data), **options), cache)
