import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, log_loss

from training.evaluation.metrics import accuracy, brier, ece, nll


def test_nll_and_brier_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    probabilities, labels = random.dirichlet(np.ones(4), 200), random.integers(0, 4, 200)
    assert nll(probabilities, labels) == pytest.approx(log_loss(labels, probabilities))
    assert brier(probabilities, labels) == pytest.approx(
        brier_score_loss(labels, probabilities) / 4
    )


def test_accuracy_and_ece_by_hand():
    probabilities = np.array([[1, 0], [0.9, 0.1], [0.9, 0.1], [0.45, 0.55]])
    labels = np.array([0, 0, 1, 1])
    assert accuracy(probabilities, labels) == 0.75
    assert ece(probabilities, labels) == pytest.approx((0 + 2 * 0.4 + 0.45) / 4)
