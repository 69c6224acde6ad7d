import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from demur.service.api.middleware import RetryThrottle, _read_query
from demur.service.api.routes import AnswerOptions
from demur.service.settings import Settings
from tests.harness.apps import create_app

KEY = {"authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(predictor):
    with TestClient(create_app(predictor, Settings(api_key="s3cret\n"))) as client:
        yield client


@pytest.mark.parametrize(
    "path", ["/predict", "/predict/batch", "/model", "/metrics", "/docs", "/openapi.json"]
)
def test_the_key_guards_every_route(guarded, seven, path):
    request = ("POST", path) if "predict" in path else ("GET", path)
    refusal = guarded.request(*request, content=seven)
    assert (refusal.status_code, refusal.json()["code"]) == (401, "unauthorized")
    assert "www-authenticate" in refusal.headers
    assert guarded.request(*request, content=seven, headers=KEY).status_code == 200


def test_the_probes_alone_need_no_key(guarded):
    paths = ("/healthz", "/readyz", "/nowhere", "/healthz/x")
    assert [guarded.get(path).status_code for path in paths] == [200, 200, 401, 401]


@pytest.mark.parametrize(
    "header", [b"Bearer s3cre", b"Bearer s3cret2", b"Bearer", b"s3cret", b"Bearer \xe9", b"Basic a"]
)
def test_a_wrong_key_is_refused(guarded, header):
    assert guarded.get("/model", headers={b"authorization": header}).status_code == 401


def test_a_browser_is_asked_for_the_key_as_a_password(guarded):
    assert guarded.get("/docs").headers["www-authenticate"].startswith("Basic")
    assert guarded.get("/docs", auth=("anyone", "s3cret")).status_code == 200
    assert guarded.get("/docs", auth=("s3cret", "")).status_code == 401


def test_openapi_tells_of_the_key_only_when_there_is_one(guarded, client):
    paths = guarded.get("/openapi.json", headers=KEY).json()["paths"]
    assert paths["/predict"]["post"]["security"] == [{"key": []}]
    assert "security" not in paths["/healthz"]["get"]
    assert "securitySchemes" not in client.get("/openapi.json").text


def test_an_empty_key_is_no_key_and_a_blank_one_is_a_mistake(monkeypatch):
    monkeypatch.setenv("DEMUR_API_KEY", "")
    assert Settings().api_key is Settings(api_key="").api_key is None
    assert "s3cret" not in repr(Settings(api_key="s3cret"))
    with pytest.raises(ValidationError, match="white space"):
        Settings(api_key=" ")


def test_refusals_at_a_modest_rate_hold_nobody():
    throttle = RetryThrottle()
    for tick in range(3000):
        now = 100 + tick / 80
        assert throttle.hold("pooled", now) == 0
        throttle.refused("pooled", now)


def test_a_flood_holds_only_the_connections_that_come_back_too_soon():
    throttle = RetryThrottle()
    for connection in range(2000):
        throttle.refused(connection, now=100)
    assert throttle.hold(1999, now=100.25) == pytest.approx(0.75)
    assert throttle.hold(1998, now=101) == 0
    assert throttle.hold("never refused", now=100) == 0


def test_connections_that_never_come_back_are_forgotten():
    throttle = RetryThrottle()
    for connection in range(10_000):
        throttle.refused(connection, now=100 + connection / 1000)
    assert len(throttle._held_until) <= 1001


GOOD = ["", "top_k=2", "top_k=1&top_k=3", "members=yes&source=a+b", "unknown=1", "top_k=2.0"]
BAD = ["top_k=0", "top_k=", "top_k=two", "members=perhaps", "source=" + "a" * 65]


@pytest.mark.parametrize("query", GOOD + BAD)
def test_the_fast_path_answers_as_the_documented_route_does(predictor, seven, query, monkeypatch):
    def ask():
        with TestClient(create_app(predictor, Settings())) as client:
            response = client.post(
                f"/predict?{query}", content=seven, headers={"x-request-id": "1"}
            )
        return response.status_code, response.headers["content-type"], response.json()

    assert (_read_query(AnswerOptions, query.encode()) is not None) == (query in GOOD)
    short = ask()
    monkeypatch.setattr("demur.service.api.middleware._read_query", lambda *_: None)
    assert ask() == short


def test_a_hold_lasts_as_long_as_the_client_was_told_to_wait():
    throttle = RetryThrottle()
    for connection in range(2000):
        throttle.refused(connection, now=100, retry_after=2.5)
    assert throttle.hold(1999, now=100) == 3
