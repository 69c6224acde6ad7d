import numpy as np
import pytest
import torch
from scipy.special import log_softmax, logsumexp

from demur.training.backbones.scratch import LeNet5, WideResNet
from demur.training.graph.editing import Runner
from demur.training.graph.export import to_onnx
from demur.training.module.decomposition import decompose
from demur.training.module.multi_output import (
    Examples,
    MultiOutputModule,
    Recipe,
    deal_epoch,
    default_recipe,
    module_size,
    thesis_recipe,
    train_module,
)


def size(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(("heads", "total"), [(3, 48_836), (15, 102_476)])
def test_lenet_has_the_published_size(heads, total):
    backbone = size(LeNet5((28, 28, 1), 10))
    assert backbone == 44_426
    assert backbone + size(MultiOutputModule(84, 10, heads)) == total


@pytest.mark.parametrize(
    ("classes", "alone", "total"), [(10, 36_489_290, 36_573_590), (100, 36_546_980, 39_189_980)]
)
def test_wrn_28_10_has_the_published_size(classes, alone, total):
    with torch.device("meta"):
        assert size(WideResNet(28, 10, 3, classes)) == alone
        assert alone + size(MultiOutputModule(640, classes, 10)) == total


def test_a_thousand_classes_need_a_narrower_module():
    with torch.device("meta"):
        assert round(size(MultiOutputModule(2048, 1000, 10)) / 1e6) == 221
        width = default_recipe(5, 2048, 1000, backbone_size=25_000_000).width
        narrow = size(MultiOutputModule(2048, 1000, 5, width))
    assert narrow == module_size(2048, 1000, 5, width) <= 2_500_000
    assert default_recipe(5, 84, 10, backbone_size=44_426).width == 10


def test_inference_is_training_with_one_example_for_all_heads():
    module, features = MultiOutputModule(7, 4, 3).eval(), torch.randn(5, 7)
    torch.testing.assert_close(
        module(features), module.forward_each(features[:, None].expand(5, 3, 7))
    )


def test_each_head_is_dealt_its_own_examples():
    rows = deal_epoch(4800, thesis_recipe(heads=3, classes=10, colour=False))
    assert rows.shape == (100, 16, 3)
    assert len(rows.unique()) == 4800


def test_training_restores_the_best_epoch_and_not_the_last():
    features = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    labels, logits = (features[:, 0] > 0).long(), torch.zeros(200, 2)
    train, contrary = Examples(features, logits, labels), Examples(features, logits, 1 - labels)

    def trained(epochs):
        torch.manual_seed(0)
        recipe = Recipe(2, 8, min_steps=20, max_epochs=epochs)
        return train_module(train, contrary, torch.ones(2), recipe).state_dict()

    torch.testing.assert_close(trained(1), trained(6))


class Decompose(torch.nn.Module):
    WEIGHTS = (0.1, 0.2, 0.3, 0.4)

    def forward(self, logits):
        return tuple(decompose(logits, torch.tensor(self.WEIGHTS)))


@pytest.fixture(scope="module")
def decompose_in_onnx():
    return Runner(to_onnx(Decompose(), {"logits": torch.zeros(1, 4, 6)}, list("abcdef")))


@pytest.mark.parametrize("scale", [0, 1, 10, 1000, 1e6])
def test_the_exported_decomposition_matches_float64(decompose_in_onnx, scale):
    logits = (np.random.default_rng(0).uniform(-1, 1, (200, 4, 6)) * scale).astype(np.float32)
    logits[:50] = logits[:50, :1]  # Members that agree exactly.
    weights = np.array(Decompose.WEIGHTS)
    log_p = log_softmax(logits.astype(np.float64), axis=2)
    log_mean = logsumexp(log_p, b=weights[:, None], axis=1)
    p, mean = np.exp(log_p), np.exp(log_mean)

    probabilities, _, total, mean_entropy, mean_kl, variance = decompose_in_onnx(logits)
    for actual, expected in (
        (probabilities, mean),
        (total, -(mean * log_mean).sum(1)),
        (mean_entropy, -(p * log_p).sum(2) @ weights),
        (mean_kl, (p * (log_p - log_mean[:, None])).sum(2) @ weights),
        (variance, ((p - mean[:, None]) ** 2).sum(2) @ weights),
        (total, mean_entropy + mean_kl),
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-6, equal_nan=False)
        assert (actual >= 0).all()
