import pytest

from demur.decisions.record import Model


@pytest.fixture(scope="session")
def model(predictor):
    return Model.of(predictor, "line-1")
