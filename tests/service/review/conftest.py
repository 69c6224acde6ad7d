import os
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from demur.service.api.app import create_app
from demur.service.review import live
from demur.service.settings import Settings
from tests.harness import postgres as harness

KEY = {"authorization": "Bearer reviewer"}


@pytest.fixture(scope="session")
def postgres():
    if not (harness.INITDB or os.environ.get("CI")):
        pytest.skip("PostgreSQL is not installed")
    with harness.postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request):
    """The value of --review-database."""
    return None if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()


class Reviewed(TestClient):
    def capture(self, image):
        return self.post("/predict", content=image).json()["capture_id"]

    def say(self, capture_id, **verdict):
        return self.post("/feedback", json={"capture_id": capture_id, **verdict}, headers=KEY)

    def next(self, queue, reviewer="one"):
        query = {"queue": queue, "reviewer": reviewer}
        return self.post("/review/next", params=query, headers=KEY).raise_for_status().json()

    def live(self):
        return self.get("/model").json().get("live")


@pytest.fixture
def start(predictor, tmp_path, monkeypatch):
    """Starts one more service on the same capture folder."""
    monkeypatch.setattr(live, "FRESH_FOR", 0)
    with ExitStack() as running:

        def start(model=predictor, **settings):
            usual = {"capture": tmp_path / "captured", "audit_rate": 1, "review_key": "reviewer"}
            return running.enter_context(Reviewed(create_app(model, Settings(**usual | settings))))

        yield start
