import pytest
import torch

from demur.training.backbones.backbone import Features
from demur.training.module.last_layer import fit_last_layers, rare_class_weights


def test_only_a_rare_class_is_weighted_up():
    labels = torch.tensor([0] * 95 + [1] * 5)
    assert rare_class_weights(labels, 2).tolist() == pytest.approx([1, 4])
    assert rare_class_weights(labels[85:], 2).tolist() == [1, 1]


def test_a_rare_class_is_found_more_often_and_an_absent_one_never():
    def part(count):
        labels = 2 * (torch.arange(count) % 20 == 0).long()
        return Features(torch.randn(count, 4) + 0.4 * labels[:, None], None, None, labels)

    torch.manual_seed(0)
    folds, test = [(part(2000), part(400))], part(4000)
    weighted, plain = (
        fit_last_layers(folds, weights)[0][0](test.features).argmax(dim=1)
        for weights in (rare_class_weights(folds[0][0].labels, 3), torch.ones(3))
    )
    rare = test.labels == 2
    assert (weighted[rare] == 2).sum() > 1.5 * (plain[rare] == 2).sum() > 0
    assert 1 not in weighted
