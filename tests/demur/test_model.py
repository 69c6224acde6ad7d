import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image

import demur
from demur.inference.predictor import predict_each
from tests.conftest import ROOT

SEVEN = ROOT / "examples" / "seven.png"


@pytest.fixture(scope="module")
def model():
    return demur.load("mnist", device="cpu")


def test_every_form_of_an_image_gets_the_answer_of_the_mounted_app(model, seven):
    host = FastAPI()
    host.mount("/v", demur.create_app("mnist", device="cpu"))
    with TestClient(host) as client:
        expected = client.post("/v/predict", content=seven).json()
    image = Image.open(io.BytesIO(seven))
    grey, colour = np.array(image.convert("L")), np.array(image.convert("RGB"))
    files = [SEVEN, str(SEVEN), seven, bytearray(seven), image]
    arrays = [
        grey,
        grey[..., None],
        colour,
        grey / 255,
        grey * 1.0,
        grey.astype(int),
        grey.astype(np.uint16) * 257,
    ]
    for form in [*files, *arrays, torch.tensor(colour).permute(2, 0, 1)]:
        assert model.predict(form).model_dump() == expected


@pytest.mark.parametrize(
    ("image", "code", "words"),
    [
        ("absent.png", "unreadable_file", "No such file"),
        ("nul\0.png", "unreadable_file", "null"),
        (b"text", "unsupported_image", "known format"),
        (None, "unsupported_image", "not <class 'NoneType'>"),
        (np.linspace(0, 4095, 784).reshape(28, 28), "unsupported_image", "range is unknown"),
        (np.linspace(-2, 2, 784).reshape(28, 28), "unsupported_image", "normalised already"),
        (np.full((28, 28), np.nan), "unsupported_image", "nan"),
        (np.zeros((28, 28), complex), "unsupported_image", "complex128"),
        (np.zeros((2, 28, 28, 3), np.uint8), "unsupported_image", "shape"),
        (np.zeros((1, 60_000), np.uint8), "unsupported_image", "200 times"),
        (torch.zeros(28, 28, requires_grad=True), "unsupported_image", "detach"),
        (Image.new("F", (28, 28)), "unsupported_image", "floating-point"),
        (Image.new("L", (0, 0)), "missing_image", "empty"),
        (Image.open(io.BytesIO(SEVEN.read_bytes()[:60])), "damaged_image", "damaged"),
    ],
)
def test_a_bad_image_is_an_input_error(model, image, code, words):
    with pytest.raises(demur.InputError, match=words) as caught:
        model.predict(image)
    assert pickle.loads(pickle.dumps(caught.value)).code == code


def test_many_come_in_order_with_errors_in_place_even_from_one_reused_buffer(model, digits):
    images, frame = digits[0][:70], np.empty((28, 28), np.uint8)

    def camera():
        for position, image in enumerate(images):
            frame[:] = image
            yield b"text" if position == 40 else frame

    answers = list(model.predict_many(camera()))
    assert answers.pop(40).code == "unsupported_image"
    alone = [model.predict(image).confidence for image in np.delete(images, 40, axis=0)]
    assert [answer.confidence for answer in answers] == pytest.approx(alone, abs=1e-5)


def test_many_takes_one_batch_at_a_time(model, bundle, seven):
    taken = itertools.count()
    assert next(model.predict_many(seven for _ in taken)).label == "7"
    assert next(taken) == bundle.manifest.max_batch


@pytest.mark.parametrize("one", ["a.png", b"bytes", np.zeros((28, 28, 3), np.uint8)])
def test_one_image_is_not_taken_for_many(model, one):
    with pytest.raises(TypeError, match="call predict"):
        model.predict_many(one)


def test_an_image_that_fails_the_model_fails_alone(predictor, digits):
    def predict(pixels):
        if not pixels.any(axis=(1, 2, 3)).all():
            raise demur.InferenceError("Not finite.")
        return predictor.predict(pixels)

    fragile = copy.copy(predictor)
    fragile.predict = predict
    outcomes = predict_each(fragile, [digits[0][0], np.zeros((28, 28), np.uint8), digits[0][1]])
    assert [isinstance(each, demur.InferenceError) for each in outcomes] == [False, True, False]


def test_rates_apply_and_mistakes_are_public_errors(model):
    assert demur.load("mnist", device="cpu", ood_rate=0.999).predict(SEVEN).ood
    for error, words, call in [
        (demur.BundleError, "not a bundle", lambda: demur.load("absent")),
        (demur.SettingError, "`ood_rate` cannot be 5", lambda: demur.load("mnist", ood_rate=5)),
        (demur.SettingError, "`device`", lambda: demur.load("mnist", device="gpu")),
        (demur.SettingError, "`top_k`", lambda: model.predict(SEVEN, top_k=0)),
        (demur.PromiseError, "images", lambda: demur.load("mnist", ood_rate=1e-6)),
        (TypeError, "'port'", lambda: demur.create_app("mnist", port=1)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_mounted_app_reads_its_own_variables_and_not_the_servers(monkeypatch):
    monkeypatch.setenv("DEMUR_PORT", "tcp://127.0.0.1:8000")  # As Kubernetes sets it.
    monkeypatch.setenv("DEMUR_API_KEY", "s3cret")
    assert TestClient(demur.create_app(device="cpu")).get("/model").status_code == 401


def test_a_list_is_not_taken_for_one_image(model):
    with pytest.raises(demur.InputError, match="call predict_many"):
        model.predict([SEVEN, SEVEN])


def test_the_error_for_a_path_names_it(model):
    with pytest.raises(demur.InputError, match=r"^absent\.png: The file cannot be read"):
        model.predict("absent.png")
