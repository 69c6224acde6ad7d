"""A new last layer, for a backbone whose classes are not the data's."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from training.backbones.features import Features
from training.module.head import Standardise

_STRENGTHS = (0.001, 0.01, 0.1, 1.0)  # scikit-learn's C, from most to least regularised.
_ABSENT = -20.0  # The logit of a class with no training image.


def balanced_weights(labels: Tensor, classes: int) -> Tensor:
    """(K,): each class counts as much in all as any other."""
    return len(labels) / (classes * labels.bincount(minlength=classes).clamp(min=1))


def fit_last_layer(train: Features, validation: Features, class_weights: Tensor) -> nn.Module:
    """Logistic regression, with the regularisation that gives the best validation NLL."""
    standardise = Standardise(train.features)
    points, held_out = standardise(train.features).numpy(), standardise(validation.features)
    regression = LogisticRegression(max_iter=300, warm_start=True)
    layers = []
    for strength in _STRENGTHS:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.set_params(C=strength)
            regression.fit(points, train.labels.numpy(), class_weights[train.labels].numpy())
        layers.append(_as_linear(regression, len(class_weights)))

    def nll(layer: nn.Linear) -> float:
        return float(functional.cross_entropy(layer(held_out), validation.labels, class_weights))

    return nn.Sequential(standardise, min(layers, key=nll))


def _as_linear(regression: LogisticRegression, classes: int) -> nn.Linear:
    weight = torch.tensor(regression.coef_, dtype=torch.float32)
    bias = torch.tensor(regression.intercept_, dtype=torch.float32)
    if len(regression.classes_) == 2:  # One logit z, as (−z/2, z/2): energy then treats both alike.
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    layer = nn.Linear(weight.shape[1], classes).requires_grad_(False)
    layer.weight.zero_()[regression.classes_] = weight
    layer.bias.fill_(_ABSENT)[regression.classes_] = bias
    return layer
