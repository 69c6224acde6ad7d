import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from service.api.app import create_app
from service.settings import Settings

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
