import pytest
from fastapi.testclient import TestClient

from service.api.app import create_app
from service.api.shortcut import _detail
from service.settings import Settings

GOOD = ["", "top_k=2", "top_k=1&top_k=3", "members=yes&source=a+b", "unknown=1", "top_k=2.0"]
BAD = ["top_k=0", "top_k=", "top_k=two", "members=perhaps", "source=" + "a" * 65]


@pytest.mark.parametrize("query", GOOD + BAD)
def test_the_shortcut_answers_as_the_documented_route_does(predictor, seven, query, monkeypatch):
    def ask():
        with TestClient(create_app(predictor, Settings())) as client:
            response = client.post(
                f"/predict?{query}", content=seven, headers={"x-request-id": "1"}
            )
        return response.status_code, response.headers["content-type"], response.json()

    assert (_detail(query.encode()) is not None) == (query in GOOD)
    short = ask()
    monkeypatch.setattr("service.api.shortcut._detail", lambda _: None)
    assert ask() == short
