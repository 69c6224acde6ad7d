"""Everything between an inspection's patches and its graph's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur.inference.devices import DeviceChoice
from demur.promises.evidence import GOOD
from demur.tensors import Outputs
from demur.training.backbones.backbone import Features
from demur.training.inspection.scorer import PatchScorer, Scores
from demur.training.module.head import Calibrator, outputs_of
from demur.training.module.last_layer import Standardise, fit_last_layers
from demur.training.module.multi_output import FOLD_WIDTH, Examples, Recipe, train_module
from demur.training.module.ood import TailNormaliser
from demur.training.module.temperature import Scored, fit_mixture, fit_temperature

COMPONENTS = ["patch_distance", "patch_classifier"]
DEFECT_SHARE = 0.05  # The most that the probabilities assume. Labels say nothing of the line's.


class DefectScore(nn.Module):
    """`Scores.images` (N, C + 1) → the OOD score (N,) and its components (N, C).

    Each is a −log p-value among the good parts.
    """

    def __init__(self, good: Tensor) -> None:
        super().__init__()
        self.components, self.whole = TailNormaliser(good[:, :-1]), TailNormaliser(good[:, -1:])

    def forward(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return self.whole(scores[:, -1:])[:, 0], self.components(scores[:, :-1])

    def features(self, scores: Tensor, kinds: Tensor) -> Tensor:
        """What the members decide by. So few can be learnt from five defects."""
        whole, components = self(scores)
        return torch.cat([(1 + whole[:, None]).log(), (1 + components).log(), kinds], dim=1)


class Members(nn.Module):
    """(N, l) → logits (N, M+1, K): of the multi-output module's heads, then a logistic layer."""

    def __init__(self, standardise: nn.Module, module: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.standardise, self.module, self.layer = standardise, module, layer

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat(
            [self.module(self.standardise(features)), self.layer(features)[:, None]], 1
        )


class _OneClass(nn.Module):
    """In place of a mixture: the one member has all the weight."""

    def forward(self, members: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        return members, members[:, 0] + 1


class InspectionHead(nn.Module):
    """Patches (N, rows, columns, D) → `OUTPUT_NAMES`, then the anomaly map, as the folds' mean."""

    def __init__(
        self, scorer: PatchScorer, score: DefectScore, folds: Sequence[Members], mixture: nn.Module
    ) -> None:
        super().__init__()
        self.scorer, self.score, self.folds = scorer, score, nn.ModuleList(folds)
        self.calibrator = Calibrator(mixture, score, shrinks=bool(folds))

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        rows, columns, width = map(int, features.shape[1:])
        images, kinds, patches = self.scorer(features.reshape(-1, rows * columns, width))
        scores = images.reshape(-1, int(images.shape[2]))
        members = 0 * scores[:, :1, None]
        if self.folds:
            inputs = (self.score.features(images[k], kinds[k]) for k in range(len(self.folds)))
            members = torch.cat([fold(each) for fold, each in zip(self.folds, inputs, strict=True)])
        anomaly_map = self.score.whole(patches.mean(dim=0).reshape(-1, 1)).reshape(
            -1, rows, columns
        )
        return *self.calibrator(members, scores, self.scorer.folds), anomaly_map


def fit_head(
    scorer: PatchScorer,
    scores: Scores,
    labels: Tensor,
    folds: Tensor,
    heads: int,
    device: DeviceChoice,
) -> tuple[InspectionHead, Outputs]:
    """From each image's `scores` in its own fold. Also gives its outputs in that fold."""
    score = DefectScore(scores.images[labels == GOOD])
    if scorer.classes == 1:
        head = InspectionHead(scorer, score, [], _OneClass())
        return head.eval(), outputs_of(
            head.calibrator, torch.zeros(len(labels), 1, 1), scores.images
        )

    features = score.features(scores.images, scores.kinds)
    table = Features(features, features[:, :0], features[:, :0], labels)
    odds = (labels == GOOD).sum() / (labels != GOOD).sum() * DEFECT_SHARE / (1 - DEFECT_SHARE)
    weights = torch.where(torch.arange(scorer.classes) == GOOD, 1, odds.clamp(max=1))
    # No fold can name a kind that it never met, and no setting mends that.
    learnt = torch.stack(
        [(labels[folds != k] == y).any() for k, y in zip(folds, labels, strict=True)]
    )
    pairs = [(table[folds != k], table[(folds == k) & learnt]) for k in range(scorer.folds)]
    width = max(scorer.classes, FOLD_WIDTH)
    recipe = Recipe(heads, width, 64, learning_rate=0.02, weight_decay=1.0, early_stopping=False)

    fitted, members = [], torch.zeros(len(labels), heads + 1, scorer.classes)
    for k, layer in enumerate(fit_last_layers(pairs, weights)[0]):
        train, standardise = pairs[k][0], Standardise(pairs[k][0].features, each=True)
        examples = Examples(standardise(train.features), layer(train.features), train.labels)
        module = train_module(examples, examples, weights, recipe, device).requires_grad_(False)
        fitted.append(Members(standardise, module, layer))
        members[folds == k] = fitted[k](features[folds == k])
    scored = Scored(*(x[learnt] for x in (members, scores.images, labels, score(scores.images)[0])))
    temperature = fit_temperature(scored.members[:, -1], scored.labels)
    head = InspectionHead(
        scorer, score, fitted, fit_mixture(scored, scored, weights, temperature)[0]
    )
    return head.eval(), outputs_of(head.calibrator, members, scores.images)
