import pytest
from fastapi.testclient import TestClient

from demur.service.settings import Settings
from tests.harness.apps import create_app


@pytest.fixture
def client(predictor):
    settings = Settings(max_body_bytes=500_000, max_images=5, max_pixels=1_000_000)
    with TestClient(create_app(predictor, settings)) as client:
        yield client
