import numpy as np
import pytest
import safetensors.torch
import torch

from demur.data.arrays import array_samples
from demur.data.samples import Dataset
from demur.errors import BackboneError, ExportError
from demur.inference.engine import Engine
from demur.training.backbones.backbone import FeatureExtractor, Features, ScoresOutput
from demur.training.backbones.checkpoints import with_weights
from demur.training.backbones.classes import BackboneCheck
from demur.training.backbones.pretrained import load_backbone
from demur.training.backbones.scratch import LeNet5
from demur.training.graph.editing import opset
from demur.training.options import FitOptions
from tests.harness import lenet_onnx
from tests.harness.lenet_onnx import MEAN, STD, WEIGHTS


def lenet(num_classes):
    return LeNet5((28, 28, 1), num_classes)


class MixesItsBatch(LeNet5):
    def __init__(self):
        super().__init__((28, 28, 1), 10)

    def forward(self, images):
        return super().forward(images - images.mean(dim=0))


@pytest.fixture(scope="module")
def reference(digits):
    """What torch makes of the first five digits: features and logits."""
    network = with_weights(lenet, 10, WEIGHTS).requires_grad_(False)
    images = (torch.tensor(digits[0][:5, None]) / 255 - MEAN) / STD
    *body, last = network
    features = torch.nn.Sequential(*body)(images)
    return features.numpy(), last(features).numpy()


@pytest.fixture
def adopt(digits, cache):
    def adopt(backbone, names="0123456789", **options):
        known = np.flatnonzero(digits[1][:600] < len(names))
        dataset = Dataset(
            "d", array_samples(digits[0][known], [names[y] for y in digits[1][known]])
        )
        options = {"mean": [MEAN], "std": [STD]} | options
        return load_backbone(FitOptions(backbone=str(backbone), **options), dataset, cache)

    return adopt


def taps(backbone, digits):
    engine = Engine(backbone.graph.SerializeToString(), "cpu", backbone.max_batch)
    return engine.run(digits[0][:5, :, :, None])


@pytest.mark.parametrize(
    ("form", "max_batch"),
    [
        ({}, 32),
        ({"channels_last": True, "ending": "softmax"}, 32),
        ({"batch": 1, "opset": 9, "ending": "softmax"}, 32),
        ({"batch": 4, "opset": 21}, 32),
        ({"batch": 1, "unbatchable": True}, 1),
    ],
    ids=str,
)
def test_any_onnx_file_gives_the_same_features_and_logits(
    adopt, reference, digits, tmp_path, form, max_batch
):
    backbone = adopt(lenet_onnx.write(tmp_path / "m.onnx", **form))
    found = taps(backbone, digits)
    np.testing.assert_allclose(found["features"], reference[0], atol=1e-4)
    np.testing.assert_allclose(found["logits"], reference[1], atol=1e-4)
    assert found["early"].shape == (5, 2 * (6 + 16))
    assert (backbone.max_batch, backbone.needs_last_layer) == (max_batch, False)
    assert bytes(tmp_path) not in backbone.weights["backbone.onnx"]


def test_a_single_logit_is_read_as_two_classes(adopt, reference, digits, tmp_path):
    backbone = adopt(lenet_onnx.write(tmp_path / "m.onnx", ending="one_logit"), names="01")
    expected = reference[1][:, :2] - reference[1][:, :1]
    np.testing.assert_allclose(taps(backbone, digits)["logits"], expected, atol=1e-4)


def test_a_flag_names_features_that_cannot_be_found(adopt, reference, digits, tmp_path, capsys):
    path = lenet_onnx.write(tmp_path / "m.onnx", ending="spelled_out")
    found = taps(adopt(path), digits)
    assert "does not end in a linear layer" in capsys.readouterr().err
    np.testing.assert_allclose(
        found["logits"], torch.tensor(reference[1]).log_softmax(1), atol=1e-3
    )
    np.testing.assert_allclose(
        taps(adopt(path, features="t10"), digits)["features"], reference[0], atol=1e-4
    )
    assert taps(adopt(path, features="t4"), digits)["features"].shape == (5, 16)
    with pytest.raises(BackboneError, match="no tensor 't100'"):
        adopt(path, features="t100")


def test_an_unstated_normalisation_is_found_and_named(adopt, tmp_path, capsys):
    backbone = adopt(lenet_onnx.write(tmp_path / "m.onnx"), mean=None, std=None)
    assert backbone.preprocessing.std[0] == pytest.approx(STD, abs=0.01)
    assert "states no normalisation" in capsys.readouterr().err


def test_a_wrong_class_order_stops_the_fit_with_the_right_one(adopt, tmp_path):
    path, names = lenet_onnx.write(tmp_path / "m.onnx"), "abdcefghij"
    with pytest.raises(BackboneError, match="--classes a b d c e f g h i j"):
        adopt(path, names)
    assert adopt(path, names, classes=list(names)).classes == list(names)


def test_one_swap_among_many_classes_is_caught_when_the_order_was_assumed():
    labels = torch.arange(200).repeat(5)
    logits = torch.eye(200)[[1, 0, *range(2, 200)]][labels]
    check, names = (
        BackboneCheck.of(Features(None, logits, None, labels)),
        [f"m{n}" for n in range(200)],
    )
    check.enforce(names, "", order_is_assumed=False)
    with pytest.raises(BackboneError, match="--classes m1 m0 m2"):
        check.enforce(names, "", order_is_assumed=True)


class WithClassToken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.head = torch.nn.Parameter(torch.ones(1, 1, 28)), torch.nn.Linear(28, 50)

    def forward(self, images):
        tokens = torch.cat([self.token.expand(len(images), -1, -1), images.flatten(1, 2)], dim=1)
        return self.head(tokens.tanh().mean(dim=1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_transformer_exported_at_a_fixed_batch_takes_any(adopt, digits, tmp_path):
    example = (torch.zeros(8, 1, 28, 28),)
    torch.onnx.export(WithClassToken().eval(), example, tmp_path / "m.onnx", verbose=False)
    backbone = adopt(tmp_path / "m.onnx")
    assert (backbone.max_batch, taps(backbone, digits)["features"].shape) == (
        32,
        (5, 28 + 2 * 2 * 28),
    )


def test_an_accuracy_near_chance_stops_the_fit_with_the_likely_causes(adopt, tmp_path):
    with pytest.raises(BackboneError, match=r"(?s)near chance.*--mean and --std.*--new-last-layer"):
        adopt(lenet_onnx.write(tmp_path / "m.onnx"), std=[255])


@pytest.mark.slow
def test_a_factory_with_a_wrapped_checkpoint_gives_the_same_model(
    adopt, reference, digits, tmp_path
):
    state = {f"module.{k}": v for k, v in safetensors.torch.load_file(WEIGHTS).items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "w.pt")
    backbone = adopt(f"{__name__}:lenet", names="012", weights=tmp_path / "w.pt")
    np.testing.assert_allclose(taps(backbone, digits)["logits"], reference[1], atol=1e-4)
    assert (backbone.classes, backbone.needs_last_layer) == (list("012"), True)
    assert backbone.exposure == "probably_seen"


@pytest.mark.slow
def test_a_model_that_mixes_its_batch_fails_the_export_check(adopt):
    with pytest.raises(ExportError, match="At batch size 1"):
        adopt(f"{__name__}:MixesItsBatch", weights=WEIGHTS)


def test_a_pickled_model_is_never_unpickled(adopt, tmp_path):
    torch.save(lenet(10), tmp_path / "whole.pt")
    with pytest.raises(BackboneError, match=r"holds a pickled .*LeNet5.*state_dict"):
        adopt("lenet5", weights=tmp_path / "whole.pt")


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("resnet50", {}, "Perhaps timm:resnet50"),
        ("model.pt", {}, "goes in --weights"),
        ("model.tflite", {}, "is a TFLite model. Export it to ONNX"),
        ("missing.onnx", {}, "Cannot read missing.onnx"),
        ("nowhere.module:build", {}, "Cannot import"),
        ("os:getcwd", {}, "returned a str"),
        ("timm:resnet81", {}, "Perhaps resnet"),
        ("torchvision:resnet81", {}, "Perhaps resnet"),
        ("wrn-10-1", {"weights": WEIGHTS}, "does not fit this architecture"),
        ("wrn-11-1", {"weights": WEIGHTS}, "There is no wrn-11-1"),
        ("lenet5", {"weights": WEIGHTS, "mean": [0.1, 0.2, 0.3]}, "--mean has 3 values"),
        (f"{__name__}:lenet", {"weights": WEIGHTS, "size": [64]}, "Is --size right"),
    ],
)
def test_a_mistaken_backbone_is_explained(adopt, spec, options, message):
    with pytest.raises(BackboneError, match=message):
        adopt(spec, **options)


def test_features_are_computed_once_for_each_content(adopt, digits, cache, tmp_path, monkeypatch):
    backbone = adopt(lenet_onnx.write(tmp_path / "m.onnx"))
    first = FeatureExtractor(backbone, cache)(array_samples(digits[0][700:710], "0" * 10))
    extract = FeatureExtractor(backbone, cache)
    monkeypatch.setattr(Engine, "run", None)
    again = extract(array_samples(digits[0][700:710][::-1].copy(), "1" * 10))
    assert torch.equal(again.features.flip(0), first.features)
    assert again.labels.tolist() == [1] * 10


def test_of_a_torch_models_outputs_the_scores_are_taken():
    images = torch.zeros(2, 3)
    wrapped = ScoresOutput(lambda x: (x.argmax(1), x.repeat(1, 4), x + 1))
    wrapped.choose(images, None, classes=3)
    assert torch.equal(wrapped(images), images + 1)
    wrapped.choose(images, "1", classes=3)
    assert wrapped(images).shape == (2, 12)
    with pytest.raises(BackboneError, match="no class scores under --scores 0"):
        wrapped.choose(images, "0", classes=3)


def test_an_opset_that_cuda_lacks_kernels_for_is_converted_down(adopt, tmp_path):
    assert opset(adopt(lenet_onnx.write(tmp_path / "m.onnx", opset=22)).graph) == 21


def test_a_fit_takes_the_device_that_it_is_given(adopt, cache, gpu, tmp_path):
    path = lenet_onnx.write(tmp_path / "m.onnx")
    adopt(path, device="cpu")
    assert not gpu.events
    adopt(path, device="cuda")
    assert gpu.sizes("run")
