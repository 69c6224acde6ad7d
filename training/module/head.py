"""Everything between the backbone and the graph's outputs, a new last layer included."""

import warnings

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional

from demur.service.core.tensors import OUTPUT_NAMES, Outputs
from demur.training.backbones.backbone import Features
from demur.training.module.decomposition import decompose
from demur.training.module.multi_output import MultiOutputModule
from demur.training.module.ood import COMPONENTS, CorruptionEstimator, OodComponents, OodScore
from demur.training.module.temperature import Mixture

_STRENGTHS = (0.001, 0.01, 0.1, 1.0)  # scikit-learn's C, from most to least regularised.
_ABSENT = -20.0  # The logit of a class with no training image.


class Standardise(nn.Module):
    """Centres the features and gives them one common scale, which keeps their geometry."""

    centre: Tensor
    scale: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", features.mean(dim=0))
        self.register_buffer("scale", features.var(dim=0).mean().sqrt().clamp(min=1e-20))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.scale


class FeatureScorers(nn.Module):
    """What is learnt from the training images, whatever the number of heads."""

    def __init__(
        self,
        prepare: nn.Module,
        last_layer: nn.Module | None,
        ood_components: OodComponents,
        corruption: CorruptionEstimator | None,
    ) -> None:
        super().__init__()
        self.prepare = prepare
        self.last_layer = last_layer
        self.ood_components = ood_components
        self.corruption = corruption

    def logits(self, features: Tensor, own: Tensor) -> Tensor:
        """The backbone's, for the data's classes."""
        logits: Tensor = own if self.last_layer is None else self.last_layer(features)
        return logits

    def shift_scores(self, features: Tensor, logits: Tensor, early: Tensor) -> Tensor:
        """(N, S): the OOD components, then any estimate of corruption."""
        components: Tensor = self.ood_components(features, logits, early)
        if self.corruption is None:
            return components
        corruption = self.corruption(self.ood_components.early_layers.whiten(early))
        return torch.cat([components, corruption[:, None]], dim=1)


class Ensemble(nn.Module):
    """All that is learnt from the training images: the scorers, and the heads."""

    def __init__(self, scorers: FeatureScorers, module: MultiOutputModule) -> None:
        super().__init__()
        self.scorers = scorers
        self.module = module

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> tuple[Tensor, Tensor]:
        """The members' logits (N, M+1, K), the backbone's last, and the shift scores (N, S)."""
        logits = self.scorers.logits(features, logits)
        members = torch.cat([self.module(self.scorers.prepare(features)), logits[:, None]], dim=1)
        return members, self.scorers.shift_scores(features, logits, early)


class Calibrator(nn.Module):
    """What is learnt from the validation images: the mixture and the OOD score."""

    def __init__(self, mixture: Mixture, score: OodScore) -> None:
        super().__init__()
        self.mixture = mixture
        self.score = score

    def forward(self, members: Tensor, shift_scores: Tensor) -> tuple[Tensor, ...]:
        """The graph's outputs, in the order of `OUTPUT_NAMES`."""
        logits, weights = self.mixture(members, shift_scores)
        ood = self.score(shift_scores[:, : len(COMPONENTS)])
        return *decompose(logits, weights), weights, *ood, members[:, -1]


class UncertaintyHead(nn.Module):
    def __init__(self, ensemble: Ensemble, calibrator: Calibrator) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.calibrator = calibrator

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = self.calibrator(*self.ensemble(features, logits, early))
        return outputs


@torch.no_grad()
def outputs_of(module: UncertaintyHead | Calibrator, *inputs: Tensor) -> Outputs:
    values = (tensor.numpy() for tensor in module(*inputs))
    return Outputs(**dict(zip(OUTPUT_NAMES, values, strict=True)))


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
