from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from demur.service.review import upkeep
from demur.service.settings import Settings
from tests.harness.apps import create_app, sole_model

KEY = {"authorization": "Bearer reviewer"}


class Reviewed(TestClient):
    def capture(self, image):
        capture_id = self.post("/predict", content=image).json()["capture_id"]
        self.catch_up()
        return capture_id

    def say(self, capture_id, **verdict):
        return self.post("/feedback", json={"capture_id": capture_id, **verdict}, headers=KEY)

    def next(self, queue, reviewer="one"):
        return self.ask("next", queue=queue, reviewer=reviewer).raise_for_status().json()

    def ask(self, route, json=None, **query):
        return self.post(f"/review/{route}", params=query, json=json, headers=KEY)

    def catch_up(self):
        """What its threads would do within a second."""
        if review := sole_model(self.app).review:
            review.tend_store()
            review.follow_journal()
        return self

    def live(self):
        return self.catch_up().get("/model").json().get("live")


@pytest.fixture
def start(predictor, tmp_path, monkeypatch):
    """Starts one more service on the same capture folder."""
    monkeypatch.setattr(upkeep, "REST", 0)
    with ExitStack() as running:

        def start(model=predictor, **settings):
            usual = {"capture": tmp_path / "captured", "audit_rate": 1, "review_key": "reviewer"}
            return running.enter_context(Reviewed(create_app(model, Settings(**usual | settings))))

        yield start
