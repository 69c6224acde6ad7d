import base64
import gzip
import json
from contextlib import closing

import httpx2
import numpy as np
import pytest
import tritonclient.http as triton
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from demur.service.settings import Settings
from tests.harness.apps import create_app
from tests.harness.live import live, until
from tests.harness.scraping import Scrape
from tests.harness.server import png
from tests.harness.threaded import serving
from tests.harness.wide import CLASSES, RULE, wide_model
from tests.service.test_fuzzing import mutated, values

INFER = "/v2/models/mnist/infer"
KEY = {"authorization": "Bearer s3cret"}
PIXELS = {"name": "pixels", "datatype": "UINT8", "shape": [1, 28, 28, 1], "data": [0] * 784}
TWO_FILES = {"name": "image", "datatype": "BYTES", "shape": [2]}


@pytest.fixture(scope="module")
def address(predictor):
    limits = {"max_images": 70, "max_body_bytes": 3_000_000}
    with serving(create_app(predictor, Settings(api_key="s3cret", **limits))) as address:
        yield address


@pytest.fixture(scope="module")
def http(address):
    with httpx2.Client(base_url=f"http://{address}", headers=KEY, trust_env=False) as client:
        client.timeout = 60
        yield client


@pytest.fixture
def server(address):
    with closing(triton.InferenceServerClient(address)) as client:
        yield client


@pytest.fixture(scope="module")
def images(digits):
    """More than a model batch, and the last of them foreign."""
    return np.concatenate([digits[0][:39], 255 - digits[0][:1]])[..., None]


def infer(server, sent, model="mnist", **options):
    return server.infer(model, [sent], headers=dict(KEY), **options)  # It adds to the headers.


def tensor(name, array, binary=True):
    datatype = np_to_triton_dtype(array.dtype)
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def files(*contents):
    return tensor("image", np.array(contents, object))


def with_binary(entry, data, **document):
    entry = {**entry, "data": None, "parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [entry], **document}).encode()
    return {"content": head + data, "headers": {"inference-header-content-length": str(len(head))}}


def test_health_needs_no_key_and_all_else_does(server):
    assert server.is_server_live()
    assert server.is_server_ready()
    assert server.is_model_ready("mnist", headers=KEY)
    assert not server.is_model_ready("mnist")
    assert "binary_tensor_data" in server.get_server_metadata(KEY)["extensions"]
    with pytest.raises(InferenceServerException, match=r"\[401\] Send the API key"):
        server.infer("mnist", [files(b"")])


def test_the_model_has_its_name_an_alias_and_one_version(server, predictor):
    version = predictor.id.partition("@")[2]
    metadata = server.get_model_metadata("demur", version, KEY)
    assert (metadata["name"], metadata["versions"]) == ("mnist", [version])
    assert server.is_model_ready("mnist", "1", KEY)
    assert not server.is_model_ready("mnist", "2", KEY)
    with pytest.raises(InferenceServerException, match=r"\[404\].*no model 'resnet'"):
        infer(server, files(b""), model="resnet")


def test_the_outputs_are_as_the_metadata_says(server, images):
    result = infer(server, tensor("pixels", images), request_id="r1")
    assert result.get_response()["id"] == "r1"
    metadata = server.get_model_metadata("mnist", headers=KEY)
    assert {"name": "pixels", "datatype": "UINT8", "shape": [-1, 28, 28, 1]} in metadata["inputs"]
    assert len(result.get_response()["outputs"]) == len(metadata["outputs"])
    for output in metadata["outputs"]:
        array = result.as_numpy(output["name"])
        assert list(array.shape) == [len(images), *output["shape"][1:]]
        assert np_to_triton_dtype(array.dtype) == output["datatype"]


@pytest.mark.parametrize("form", ["pixels", "pixels in JSON", "files", "a column", "base64"])
def test_every_form_of_input_gets_the_answers_of_predict(server, http, images, form):
    encoded = np.array([png(image[..., 0]) for image in images], object)
    texts = [base64.b64encode(file).decode() for file in encoded]
    sent = {
        "pixels": tensor("pixels", images),
        "pixels in JSON": tensor("pixels", images, binary=False),
        "files": tensor("image", encoded),
        "a column": tensor("image", encoded[:, None]),
        "base64": tensor("image", np.array(texts, object), binary=False),
    }[form]
    got = infer(server, sent).as_numpy
    answers = http.post("/predict/batch?members=true", json={"images": texts}).json()["results"]
    assert answers[-1]["ood"]
    for row, answer in enumerate(answers):
        flat = answer | answer["uncertainty"]
        for name in ("index", "confidence", "ood", "ood_score", "defer", *answer["uncertainty"]):
            assert got(name)[row].item() == pytest.approx(flat[name], rel=1e-3, abs=1e-5), name
        assert got("ood_p_value")[row] == pytest.approx(answer["ood_p_value"], abs=2e-3)
        assert got("label")[row].decode() == answer["label"]
        assert got("reasons")[row].decode() == ",".join(answer["reasons"])
        in_set = np.flatnonzero(got("prediction_set")[row])
        assert set(map(str, in_set)) == set(answer["prediction_set"])
        members = [member["probabilities"] for member in answer["members"]]
        np.testing.assert_allclose(got("member_probabilities")[row], members, atol=1e-4)


def test_requested_outputs_come_in_order_and_each_in_its_own_form(server, seven):
    wanted = [
        triton.InferRequestedOutput("defer"),
        triton.InferRequestedOutput("label", binary_data=False),
        triton.InferRequestedOutput("probabilities", class_count=2),
    ]
    result = infer(server, files(seven), outputs=wanted)
    forms = [(output["name"], "data" in output) for output in result.get_response()["outputs"]]
    assert forms == [("defer", False), ("label", True), ("probabilities", False)]
    assert result.as_numpy("label").tolist() == ["7"]
    [[first, _]] = result.as_numpy("probabilities")
    assert first.endswith(b":7:7")


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_request_may_be_compressed(server, seven, algorithm):
    result = infer(server, files(seven), request_compression_algorithm=algorithm)
    assert result.as_numpy("index").tolist() == [7]


def test_plain_json_may_be_nested_and_have_nulls(http, images):
    entry = PIXELS | {"data": images[:1].tolist(), "parameters": None}
    nested = http.post(INFER, json={"inputs": [entry], "outputs": None, "id": None})
    flat = http.post(INFER, json={"inputs": [PIXELS | {"data": images[0].ravel().tolist()}]})
    assert nested.headers["content-type"] == "application/json"
    assert nested.json() == flat.json()


def test_answers_count_as_traffic_and_a_failed_request_counts_none(server, http, images, seven):
    before = Scrape(http)("demur_predictions_total")
    infer(server, tensor("pixels", images), parameters={"source": "door"})
    with pytest.raises(InferenceServerException, match=r"\[415\] Image 1: This is not an image"):
        infer(server, files(seven, b"junk", seven))
    metric = Scrape(http)
    assert metric("demur_predictions_total") - before == len(images)
    assert metric("demur_source_predictions_total", source="door") == len(images)
    assert metric("demur_requests_total", route="/v2/models/{model}/infer", status="415") == 1


def test_colour_pixels_reach_the_model_and_the_capture_unchanged(predictor, tmp_path):
    wide = wide_model(predictor)
    pixels = np.random.default_rng(0).integers(0, 256, (1, *RULE.shape), np.uint8)
    request = with_binary(PIXELS | {"shape": pixels.shape}, pixels.tobytes())
    with TestClient(create_app(wide, Settings(capture=tmp_path, audit_rate=1))) as client:
        label, *_ = client.post("/v2/models/wide/infer", **request).json()["outputs"]
    assert label["data"] == [CLASSES[-1]]
    np.testing.assert_array_equal(wide.seen[-1], pixels[0])
    [kept] = tmp_path.glob("audit/*.png")
    with Image.open(kept) as image:
        np.testing.assert_array_equal(image, pixels[0])


def asking(outputs=(), **changes):
    return {"json": {"inputs": [PIXELS | changes], "outputs": outputs}}


def compressed(content, encoding="gzip"):
    return {"content": content, "headers": {"content-encoding": encoding}}


MISTAKES = [
    ({"content": b""}, 400, "not valid JSON"),
    ({"json": []}, 400, "must be a JSON object"),
    ({"json": {}}, 400, "inputs: Field required"),
    ({"json": {"inputs": []}}, 400, "has none"),
    ({"json": {"inputs": [PIXELS, PIXELS]}}, 400, "Send one input"),
    ({"json": {"inputs": [{}] * 1000}}, 400, "at most 64 items"),
    (asking(name="input__0"), 400, "has 'input__0'"),
    (asking(datatype="FP32"), 400, "has 'pixels' 'FP32'"),
    (asking(shape=[1, 1, 28, 28]), 400, "[-1, 28, 28, 1]"),
    (asking(shape=[-1, 28, 28, 1]), 400, "inputs.0.shape.0"),
    (asking(shape=[0, 28, 28, 1]), 400, "holds no image"),
    (asking(shape=[71, 28, 28, 1]), 413, "at most 70 images"),
    (asking(data=[0] * 783), 400, "takes 784 elements"),
    (asking(data=[256] * 784), 400, "from 0 to 255"),
    (asking(data=[0.5] * 784), 400, "from 0 to 255"),
    (asking(data=[0] * 1_100_000), 413, "as binary data"),
    (asking(data=None), 400, "needs `data`"),
    (asking(data=None, parameters={"binary_data_size": 784}), 400, "and 0 follow"),
    (asking(**TWO_FILES, data=["AAAA", "/etc/seven.png"]), 400, "Image 1: The image is not valid"),
    (asking([{"name": "logits"}]), 400, "no output 'logits'"),
    (asking([{"name": "ood"}] * 2), 400, "only once"),
    (asking([{"name": "ood", "parameters": {"classification": 1}}]), 400, "Only the output"),
    (with_binary(PIXELS, bytes(785)), 400, "the data has more"),
    (with_binary(TWO_FILES, b"\xff\0\0\0abc"), 400, "cut short"),
    (with_binary(TWO_FILES, bytes(4000)), 400, "the data has more"),
    ({"content": b"{}", "headers": {"inference-header-content-length": "3"}}, 400, "from 1 to 2"),
    ({"content": bytes(3_000_001)}, 413, "is over 3,000,000 bytes"),
    (compressed(gzip.compress(bytes(3_000_001))), 413, "inflates past"),
    (compressed(gzip.compress(b"{}")[:-4]), 400, "cut short"),
    (compressed(b"{}"), 400, "damaged"),
    (compressed(b"{}", "br"), 415, "gzip or deflate"),
]


@pytest.mark.parametrize(("sent", "status", "words"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_is_explained_in_the_protocols_own_shape(http, sent, status, words):
    response = http.post(INFER, **sent)
    assert (response.status_code, set(response.json())) == (status, {"error", "code"})
    assert words in response.json()["error"]


@settings(max_examples=100)
@given(
    entry=st.dictionaries(st.sampled_from([*PIXELS, "parameters"]), values, max_size=1),
    rest=st.dictionaries(st.sampled_from(["id", "outputs", "parameters"]), values, max_size=1),
    binary=mutated(b"\x08\0\0\0P1 1 1 0" * 2),
)
def test_a_mutated_request_gets_an_answer_or_a_refusal(http, entry, rest, binary):
    in_json = json.dumps({"inputs": [PIXELS | entry], **rest})
    assert http.post(INFER, content=in_json).status_code < 500
    assert http.post(INFER, **with_binary(TWO_FILES | entry, binary, **rest)).status_code < 500


@pytest.mark.anyio
async def test_it_shares_the_batcher_and_the_admission_of_predict(predictor, seven):
    body = json.dumps({"inputs": [PIXELS]}).encode()
    async with live(predictor, max_wait=250, deadline=1000) as service:
        service.pace(100)
        accepted = [await service.occupy_model(seven), await service.post(INFER, body)]
        accepted.append(await service.post("/predict", seven))
        await until(lambda: service.load.queued_images == 3)
        refusal = await (await service.post(INFER, b"", size=len(body))).reply()
        assert (refusal.status, refusal.json()["code"]) == (503, "overloaded")
        assert "error" in refusal.json()
        assert "retry-after" in refusal.headers
        service.gate.set()
        assert [(await wire.reply()).status for wire in accepted] == [200] * 3
        assert sum(service.batches) == 3
        assert service.admission.held_bytes == 0


@pytest.mark.anyio
async def test_a_fault_turns_every_probe_red(predictor, seven):
    async with live(predictor) as service:
        service.predictor.predict = None
        await service.ask("/predict", seven)
        await until(lambda: service.pipeline.fault)
        for path in ("health/live", "health/ready", "models/mnist/ready"):
            assert (await service.ask(f"/v2/{path}")).status == 503
