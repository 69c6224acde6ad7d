"""Seeded mutations of all that a stranger can hand the service: requests, images and bundles."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from demur.bundle.folder import read_bundle
from demur.errors import DemurError
from demur.images.decoding import FORMATS
from demur.inference.predictor import Predictor
from demur.service.settings import Settings
from tests.conftest import SHIPPED
from tests.harness.apps import create_app
from tests.harness.files import picture, saved
from tests.harness.server import serve

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on damaged files.

FILES = {kind: saved(picture((48, 32), 0), kind) for kind in FORMATS}
MANIFEST = json.loads((SHIPPED / "manifest.json").read_text())

texts = st.text(max_size=8) | st.sampled_from(["\ud800", "a\0b", "../x", "<b>", "nan"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-1, 40) | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


@st.composite
def mutated(draw, file):
    """Some stretches overwritten, cut out or inserted, mostly in the header."""
    data = bytearray(file)
    for _ in range(draw(st.integers(1, 6))):
        at = draw(st.integers(0, 300) | st.integers(0, len(file)))
        new = draw(st.binary(max_size=4))
        data[at : at + draw(st.sampled_from([len(new), len(new), len(new), 0, 50]))] = new
    return bytes(data)


def places(node, path=()):
    """The path of every value in a JSON document."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*path, key)
            yield from places(node[key], (*path, key))


@pytest.fixture(scope="module")
def client(predictor):
    with TestClient(create_app(predictor, Settings(max_pixels=1_000_000))) as client:
        yield client


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(SHIPPED, tmp_path_factory.mktemp("fuzzed") / "bundle")


@pytest.mark.parametrize("kind", FORMATS)
@given(data=st.data())
def test_a_mutated_image_gets_an_answer_or_a_refusal(client, kind, data):
    response = client.post("/predict", content=data.draw(mutated(FILES[kind])))
    assert response.status_code in (200, 400, 413, 415, 422)
    assert b"null" not in response.content or response.status_code != 200


@settings(max_examples=200)
@given(
    body=mutated(b'--b\r\nContent-Disposition: form-data; filename="a"\r\n\r\nP1 1 1 0\r\n--b--')
    | mutated(b'{"images": ["UDEgMSAxIDA="], "image": "data:,UDEgMSAxIDA="}')
    | values.map(lambda value: json.dumps({"image": value, "images": value}).encode()),
    content_type=st.just(b"multipart/form-data; boundary=b")
    | mutated(b"multipart/form-data; boundary*0*=utf-8''b; boundary*1=\"c\""),
    path=st.sampled_from(["/predict", "/predict/batch"]),
)
def test_a_mutated_envelope_gets_an_answer_or_a_refusal(client, body, content_type, path):
    headers = {b"content-type": bytes(byte for byte in content_type if 32 <= byte < 127)}
    assert client.post(path, content=body, headers=headers).status_code < 500


@settings(max_examples=200)
@given(
    place=st.sampled_from([place for place in places(MANIFEST) if place[0] != "provenance"]),
    value=values | st.just(...),
)
@pytest.mark.slow
def test_a_mutated_manifest_is_refused_with_a_cause_or_serves(folder, seven, place, value):
    document = node = copy.deepcopy(MANIFEST)
    for key in place[:-1]:
        node = node[key]
    if value is ...:
        del node[place[-1]]
    else:
        node[place[-1]] = value
    (folder / "manifest.json").write_text(json.dumps(document))
    try:
        predictor = Predictor(read_bundle(folder), device="cpu")
    except DemurError:
        return
    with TestClient(create_app(predictor, Settings())) as client:
        assert client.post("/predict?members=true", content=seven).status_code == 200
        assert client.get("/model").status_code == client.get("/metrics").status_code == 200


SCHEMATHESIS = """
# A schema cannot say that bytes must be an image, so refusing some valid bytes is no fault.
checks.positive_data_acceptance.enabled = false

# A batch answers 200, with an error in the place of each item that breaks the schema.
[[operations]]
include-path = "/predict/batch"
checks.negative_data_rejection.enabled = false

[parameters]
deadline_ms = 60000  # A short one is rightly refused with 503.
"""


@pytest.mark.slow
def test_schemathesis_finds_nothing(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    with serve(SHIPPED, "--api-key", "s3cret") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--header", "Authorization: Bearer s3cret", "--seed", "0", "--no-color"]
        command += ["--max-examples", "30", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout
        assert "Traceback" not in server.log.read_text()
