import base64
import gzip
import socket
import zlib

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from demur.service.settings import Settings
from tests.conftest import ROOT
from tests.harness.apps import create_app
from tests.harness.files import FIFTY_MEGAPIXELS, header_bombs, saved

BOMBS = header_bombs()


@pytest.fixture(scope="module")
def default(predictor):
    with TestClient(create_app(predictor, Settings())) as client:
        yield client


def test_a_fifty_megapixel_photo_passes(default):
    photo = saved(Image.new("L", FIFTY_MEGAPIXELS, 90), "JPEG")
    assert default.post("/predict", content=photo).status_code == 200


@pytest.mark.parametrize("kind", BOMBS)
def test_a_bomb_is_refused_before_any_canvas_is_made(default, kind, monkeypatch):
    for allocator in ("PIL.Image.core.new", "PIL.Image.core.fill", "PIL._webp.WebPAnimDecoder"):
        monkeypatch.setattr(allocator, lambda *_: 1 / 0)
    problem = default.post("/predict", content=BOMBS[kind]).json()
    assert problem["status"] == 413
    assert problem["code"] == ("json_too_complex" if kind == "JSON" else "too_many_pixels")


@pytest.mark.parametrize(("depth", "status"), [(16, 200), (17, 413), (5000, 413)])
def test_json_has_a_depth_limit(default, seven, depth, status):
    note = "[" * (depth - 1) + '"[[[ is only text"' + "]" * (depth - 1)
    body = f'{{"image": "{base64.b64encode(seven).decode()}", "note": {note}}}'
    assert default.post("/predict", content=body).status_code == status


def test_a_form_of_countless_fields_is_refused(default):
    body = b"--b\r\nA: b\r\n\r\n\r\n" * 20_000 + b"--b--"
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert default.post("/predict", content=body, headers=headers).status_code == 413


def form(*parts):
    """Each part is the end of its Content-Disposition, and its content."""
    head = b"--cut\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n"
    return b"".join(head % part for part in parts) + b"--cut--\r\n"


FORM = {"content-type": "multipart/form-data; boundary=cut"}
NAMED, NAMELESS, LEFT_EMPTY = b'"f"; filename="a.png"', b'"f"', (b'"f"; filename=""', b"")


@pytest.mark.parametrize("kind", [FORM["content-type"], "multipart/form-data", "text/plain"])
@pytest.mark.parametrize("disposition", [NAMED, NAMELESS])
def test_a_form_needs_no_file_name_or_boundary_and_may_have_spare_parts(
    client, seven, kind, disposition
):
    body = form((b'"note"', b"hello"), LEFT_EMPTY, (disposition, seven), LEFT_EMPTY)
    answer = client.post("/predict", content=body, headers={"content-type": kind})
    assert answer.json()["label"] == "7"


def test_no_part_of_a_batch_shifts_the_answers(client, seven):
    parts = [(NAMED, seven), (NAMELESS, seven), LEFT_EMPTY, (NAMELESS, b"a.png"), (NAMED, seven)]
    body = form((b'"note"', b"hello"), *parts, LEFT_EMPTY)
    results = client.post("/predict/batch", content=body, headers=FORM).json()["results"]
    assert [each.get("label") for each in results] == ["7", "7", None, None, "7"]
    assert results[2]["error"]["code"] == "missing_image"


@pytest.mark.parametrize(("field", "gap"), [(b'"images[%d]"', b""), (b'"f%d"', b"undefined")])
def test_a_gap_among_numbered_fields_keeps_its_place(client, seven, field, gap):
    body = form(*((field % n, content) for n, content in enumerate([seven, gap, seven])))
    results = client.post("/predict/batch", content=body, headers=FORM).json()["results"]
    assert [each.get("label") for each in results] == ["7", None, "7"]


def test_a_text_field_is_no_image_whatever_its_type(client, seven):
    body = form((b'"note"\r\nContent-Type: application/octet-stream', b"hi"), (NAMED, seven))
    assert client.post("/predict", content=body, headers=FORM).json()["label"] == "7"


def test_no_url_is_fetched_and_no_path_is_opened(default):
    path = ROOT / "examples" / "seven.png"
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        for name in (f"http://127.0.0.1:{own.getsockname()[1]}/a.png", str(path), path.as_uri()):
            for request in (
                {"json": {"image": name}},
                {"content": name},
                {"files": {"image": (name, b"")}},
            ):
                assert default.post("/predict", **request).status_code in (400, 415)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("X-Gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("UTF-8", bytes),
    ],
)
def test_a_compressed_body_is_read_on_every_route(client, seven, encoding, compress):
    for path in ("/predict", "/predict/batch", "/page/inspect"):
        response = client.post(
            path, content=compress(seven), headers={"content-encoding": encoding}
        )
        assert '"label":"7","index":7,"confidence"' in response.text


@pytest.mark.parametrize(
    ("encoding", "body", "status", "code"),
    [
        ("gzip", gzip.compress(bytes(500_001)), 413, "body_too_large"),
        ("gzip", gzip.compress(b"one") + gzip.compress(b"two"), 400, "malformed_request"),
        ("gzip", b"not compressed", 400, "malformed_request"),
        ("br", b"anything", 415, "unsupported_encoding"),
        ("gzip, gzip", b"anything", 415, "unsupported_encoding"),
    ],
    ids=["bomb", "two members", "damaged", "brotli", "twice"],
)
def test_a_compressed_body_is_refused_for_what_is_wrong(client, encoding, body, status, code):
    response = client.post("/predict", content=body, headers={"content-encoding": encoding})
    assert (response.status_code, response.json()["code"]) == (status, code)
    assert response.headers.get("accept-encoding") == ("gzip, deflate" if status == 415 else None)
