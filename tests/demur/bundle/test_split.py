import gc
from dataclasses import replace

import numpy as np
import onnx
import pytest

from demur.bundle import split
from demur.bundle.folder import read_bundle
from demur.inference import engine
from demur.inference.predictor import Predictor
from demur.promises.rates import Rates
from tests.conftest import ROOT


@pytest.fixture(autouse=True)
def _any_backbone_is_large(monkeypatch):
    monkeypatch.setattr(split, "LEAST_SHARED", 0)


@pytest.mark.parametrize(
    "name", ["models/mnist", "models/cifar10", *(f"tests/fixtures/format-{n}" for n in (1, 2))]
)
def test_a_split_bundle_is_the_fused_one_in_its_bytes_ids_answers_and_explanations(name):
    fused = read_bundle(ROOT / name)
    apart = fused.shareable()
    assert (apart.graph, b"".join(apart.graph_pieces())) == (b"", fused.graph)
    backbone = onnx.load_from_string(apart.split.backbone).graph
    assert not any(each.name.startswith("head/") for each in backbone.initializer)

    old, new = (
        Predictor(each, device="cpu", threads=2, parallel_batches=2) for each in (fused, apart)
    )
    pixels = fused.probes.pixels
    assert new.names_in_store == old.names_in_store
    for field, expected in vars(old.run(pixels)).items():
        np.testing.assert_allclose(getattr(new.run(pixels), field), expected, rtol=1e-4, atol=1e-5)
    first, second = (each.explainer.explain(pixels[0], True, True) for each in (old, new))
    assert (first.summary, len(first.neighbours)) == (second.summary, len(second.neighbours))


def test_bundles_on_one_backbone_hold_it_once_and_the_last_lets_it_go(bundle):
    other = read_bundle(ROOT / "models" / "cifar10")
    bundles = [each.shareable() for each in (bundle, bundle, other)]
    predictors = [Predictor(each, Rates(), "cpu", 1) for each in bundles]
    backbones = [predictor._engine._runner._backbone for predictor in predictors]
    assert backbones[0] is backbones[1] is not backbones[2]
    del predictors, backbones
    gc.collect()
    assert not engine._SHARED_SESSIONS


def test_a_split_bundle_runs_whole_on_cuda(bundle, gpu):
    predictor = Predictor(bundle.shareable(), device="cuda")
    assert predictor.device == "cuda"
    assert predictor.explainer.explain(bundle.probes.pixels[0], False, False).neighbours


@pytest.mark.parametrize("graph", [b"", b"\xff" * 9, b"\x3a\x02\x0a\x00"])
def test_a_file_that_no_fit_wrote_is_left_to_onnxruntime(bundle, graph):
    assert replace(bundle, graph=graph).shareable().split is None
