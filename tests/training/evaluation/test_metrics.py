import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torchmetrics.functional.classification import multiclass_calibration_error

from demur.training.evaluation.metrics import (
    ImageMetrics,
    Ranking,
    accuracy,
    aurc,
    ece,
    ece_floor,
    matched_threshold,
    measure,
)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def weights_for(size, random):
    """The images as they are, and then two resamples."""
    return np.vstack([np.ones(size), random.multinomial(size, np.ones(size) / size, 2)])


def test_every_resample_agrees_with_scikit_learn_and_torchmetrics(random):
    probabilities, labels = random.dirichlet(np.ones(4) / 2, 300), random.integers(0, 4, 300)
    weights = weights_for(300, random)
    found = measure(ImageMetrics.of(probabilities, labels), weights)
    for row, counts in enumerate(weights.astype(int)):
        p, y = probabilities.repeat(counts, axis=0), labels.repeat(counts)
        tensors = torch.from_numpy(p), torch.from_numpy(y)
        expected = {
            "accuracy": reference.accuracy_score(y, p.argmax(axis=1)),
            "nll": reference.log_loss(y, p),
            "brier": reference.brier_score_loss(y, p) / 4,
            "ece": multiclass_calibration_error(*tensors, 4, 15, "l1").item(),
            "mce": multiclass_calibration_error(*tensors, 4, 15, "max").item(),
        }
        assert {name: found[name][row] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("decimals", [0, 8], ids=["tied", "distinct"])
def test_detection_agrees_with_scikit_learn(random, decimals):
    scores = [random.normal(mean, 1, size).round(decimals) for mean, size in ((0, 200), (1.5, 80))]
    weights = [weights_for(len(each), random) for each in scores]
    found = Ranking(*scores).measure(*weights)
    for row, counts in enumerate(np.hstack(weights).astype(int)):
        y, s = (np.arange(280) >= 200).repeat(counts), np.concatenate(scores).repeat(counts)
        false, true, _ = reference.roc_curve(y, s, drop_intermediate=False)
        assert found["auroc"][row] == pytest.approx(reference.roc_auc_score(y, s))
        assert found["aupr"][row] == pytest.approx(reference.average_precision_score(y, s))
        assert found["fpr95"][row] == pytest.approx(false[true >= 0.95][0])


def test_accuracy_and_ece_by_hand():
    probabilities = np.array([[1, 0], [0.9, 0.1], [0.9, 0.1], [0.45, 0.55]])
    labels = np.array([0, 0, 1, 1])
    assert accuracy(probabilities, labels) == 0.75
    assert ece(probabilities, labels) == pytest.approx((0 + 2 * 0.4 + 0.45) / 4)


def test_aurc_by_hand_with_a_tie_and_a_resample():
    confidence, wrong = np.array([0.6, 0.9, 0.8, 0.8]), np.array([True, False, True, False])
    found = aurc(confidence, wrong, np.array([[1.0, 1, 1, 1], [1, 0, 0, 3]]))
    assert found == pytest.approx([(0 + 2 / 3 + 2 / 4) / 4, (0 + 1 / 4) / 4])


def test_the_floor_is_the_ece_of_a_perfectly_calibrated_model(random):
    probabilities = random.dirichlet(np.ones(3), 300)
    labels = random.multinomial(1, probabilities, (200, 300)).argmax(axis=2)
    simulated = np.mean([ece(probabilities, each) for each in labels])
    assert ece_floor(ImageMetrics.of(probabilities, labels[0])) == pytest.approx(
        simulated, rel=0.07
    )


@pytest.mark.parametrize("count", [0, 2, 5])
def test_a_matched_threshold_is_exceeded_so_many_times(count):
    scores = np.array([3.0, 1, 4, 2, 5])
    assert np.sum(scores > matched_threshold(scores, count)) == count
