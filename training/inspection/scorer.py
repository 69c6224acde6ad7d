"""Scores patches: by their distance to the good parts, and by what labelled defects have taught.

The bank is that of PatchCore (Roth et al., 2022), on features like AnomalyDINO's (Damm et al.,
2025). Every step reads one image at a time, so memory does not grow with their number.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.data.samples import Sample, flatten, spread

BANK_ROWS = 2000  # Of each layer, for all the folds together.
RARITY = 4  # A good patch joins the bank with a chance of its Mahalanobis distance to this power.
SHRINKAGE = 0.05  # Of the mean variance, added in every direction.
TOP = 3  # An image scores the mean of so many patches.
BAG = 16  # The most distant patches of an image, among which the classifier looks for the defect.
MAX_BAGS = 100  # Of good parts, and of defects, in each fold.
PENALTY = 30  # On the classifier's squared weights, for one defect. More defects share it.

Read = Callable[[Sequence[Sample]], Iterable[Tensor]]  # Gives (P, D) for each image.


@dataclass(frozen=True)
class Fold:
    good: list[Sample]
    defects: list[Sample]


class Whitening(NamedTuple):
    """Of each layer by itself, so that the good parts' patches vary alike in every direction."""

    centre: Tensor  # (D,)
    matrices: list[Tensor]

    def layers(self, patches: Tensor) -> list[Tensor]:
        centred = (patches - self.centre).split([len(each) for each in self.matrices], dim=-1)
        return [layer @ matrix for layer, matrix in zip(centred, self.matrices, strict=True)]

    def as_linear(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Directions (D, K) among whitened patches → weights and biases for plain ones."""
        weights = torch.block_diag(*self.matrices) @ directions
        return weights, -self.centre @ weights


def whitenings(folds: Sequence[Fold], read: Read, widths: Sequence[int]) -> list[Whitening]:
    """For each fold, from the good parts of the others."""
    moments = [torch.zeros(len(folds), w + 1, w + 1, dtype=torch.double) for w in widths]
    for k, fold in enumerate(folds):
        for patches in read(fold.good):
            for total, layer in zip(moments, patches.split(list(widths), dim=1), strict=True):
                with_ones = functional.pad(layer, (0, 1), value=1)
                total[k] += with_ones.T @ with_ones

    def whiten(sums: Tensor) -> tuple[Tensor, Tensor]:
        mean, square = sums[-1, :-1] / sums[-1, -1], sums[:-1, :-1] / sums[-1, -1]
        variances, axes = torch.linalg.eigh(square - mean.outer(mean))
        floor = SHRINKAGE * variances.mean().clamp(min=0) + 1e-4
        return mean.float(), (axes / (variances.clamp(min=0) + floor).sqrt()).float()

    layers = ([whiten(each.sum(dim=0) - each[k]) for each in moments] for k in range(len(folds)))
    return [Whitening(torch.cat([m for m, _ in each]), [w for _, w in each]) for each in layers]


class PatchBank(nn.Module):
    """(N, P, D) → (N, P, F): for each fold, the distance to the other folds' nearest good patches.

    Each layer finds its own neighbour, and their distances add up.
    """

    barred: Tensor

    def __init__(self, folds: Sequence[Fold], read: Read, white: Sequence[Whitening]) -> None:
        super().__init__()
        drawn = [
            _draw(read(f.good), w, BANK_ROWS // len(folds))
            for f, w in zip(folds, white, strict=True)
        ]
        self.rows = min(len(each[0]) for each in drawn)
        self.widths = [len(matrix) for matrix in white[0].matrices]
        self.layers = nn.ParameterList(
            # A patch's length is the root of its width, so a product with this is a cosine.
            nn.Parameter(torch.cat([each[at][: self.rows] for each in drawn]).T / width, False)
            for at, width in enumerate(self.widths)
        )
        self.register_buffer("barred", 4 * torch.eye(len(folds)))

    def forward(self, patches: Tensor) -> Tensor:
        distances = []
        for layer, bank in zip(patches.split(self.widths, dim=2), self.layers, strict=True):
            nearest = (layer @ bank).reshape(-1, 1, len(self.barred), self.rows).amax(dim=3)
            distances.append((2 - 2 * (nearest - self.barred).amax(dim=2)).clamp(min=0).sqrt())
        return (
            torch.stack(distances).sum(dim=0).reshape(-1, int(patches.shape[1]), len(self.barred))
        )


def _draw(images: Iterable[Tensor], white: Whitening, count: int) -> list[Tensor]:
    """Patches of each layer, by weighted reservoir sampling (Efraimidis and Spirakis, 2006).

    What is rare on good parts, such as an edge, would otherwise be missing and raise an alarm.
    """
    widths = [len(matrix) for matrix in white.matrices]
    kept = [(torch.empty(0), torch.empty(0, width)) for width in widths]
    for patches in images:
        layers = zip(patches.split(widths, dim=1), white.layers(patches), strict=True)
        for at, (layer, whitened) in enumerate(layers):
            keys = whitened.norm(dim=1) ** RARITY / torch.empty(len(layer)).exponential_()
            keys, rows = torch.cat([kept[at][0], keys]), torch.cat([kept[at][1], layer])
            best = keys.argsort(descending=True, stable=True)[:count]
            kept[at] = keys[best], rows[best]
    return [rows for _, rows in kept]


class Scores(NamedTuple):
    """As each of F folds sees N images."""

    images: Tensor  # (F, N, C + 1): each component, then the whole.
    kinds: Tensor  # (F, N, K − 1): how much the worst place resembles each kind of defect.
    patches: Tensor  # (F, N, P): the whole.


class PatchScorer(nn.Module):
    """A patch scores its distance, plus what the classifier has against it.

    The classifier can only add, so a kind of defect that it never met keeps its distance.
    """

    weights: Tensor
    biases: Tensor

    def __init__(self, bank: PatchBank, usual: Tensor, classes: int) -> None:
        """`usual` are the good parts' distances, whose spread is the unit of a score."""
        super().__init__()
        self.bank, self.folds, self.classes = bank, len(bank.barred), classes
        self.centre, self.spread = float(usual.mean()), float(usual.std().clamp(min=0.01))
        self.register_buffer("weights", torch.zeros(sum(bank.widths), self.folds, classes))
        self.register_buffer("biases", torch.zeros(self.folds, classes))

    def forward(self, patches: Tensor) -> Scores:
        return self.given(patches, self.bank(patches))

    def given(self, patches: Tensor, distances: Tensor) -> Scores:
        """(N, P, D), and the bank's (N, P, F)."""
        distance = (distances.permute(2, 0, 1) - self.centre) / self.spread
        if self.classes == 1:
            score = top_mean(distance)
            return Scores(torch.stack([score, score], dim=2), distance[:, :, :0], distance)
        shape = -1, int(patches.shape[1]), self.folds, self.classes
        linear = ((patches @ self.weights.flatten(1)).reshape(shape) + self.biases).permute(
            2, 0, 1, 3
        )
        learnt = linear[..., 0].relu()
        whole = distance + learnt
        kinds = (whole.softmax(dim=2)[..., None] * linear[..., 1:]).sum(dim=2)
        return Scores(torch.stack([*map(top_mean, (distance, learnt, whole))], dim=2), kinds, whole)


def top_mean(patches: Tensor) -> Tensor:
    return patches.topk(TOP, dim=-1).values.mean(dim=-1)


class _Bags(NamedTuple):
    patches: Tensor  # (N, BAG, D), the most distant first.
    distances: Tensor  # (N, BAG), in the scorer's unit.
    labels: Tensor  # (N,)


def fit_scorer(
    folds: Sequence[Fold], read: Read, widths: Sequence[int], classes: Sequence[str]
) -> tuple[PatchScorer, Scores]:
    """Also how each image scores in its own fold, with no F: the good and the defects of each."""
    white = whitenings(folds, read, widths)
    bank = PatchBank(folds, read, white)
    members = [(k, sample) for k, f in enumerate(folds) for sample in f.good + f.defects]
    samples = [sample for _, sample in members]
    distances = dict(zip(samples, (bank(each[None]) for each in read(samples)), strict=True))
    usual = [top_mean(distances[s][..., k]) for k, f in enumerate(folds) for s in f.good]
    scorer = PatchScorer(bank, torch.cat(usual), len(classes))

    def bags(k: int) -> _Bags:
        chosen = flatten([spread(part, MAX_BAGS) for part in (folds[k].good, folds[k].defects)])
        far = [distances[s][0, :, k].sort(descending=True, stable=True) for s in chosen]
        return _Bags(
            torch.stack([p[f.indices[:BAG]] for p, f in zip(read(chosen), far, strict=True)]),
            (torch.stack([each.values[:BAG] for each in far]) - scorer.centre) / scorer.spread,
            torch.tensor([classes.index(sample.label) for sample in chosen]),
        )

    every = [bags(k) for k in range(len(folds))] if len(classes) > 1 else []
    for k, own in enumerate(every):
        train = _Bags(*map(torch.cat, zip(*(e for e in every if e is not own), strict=True)))
        train = train._replace(patches=torch.cat(white[k].layers(train.patches), dim=2))
        directions = torch.stack([_classifier(train), *_kinds(train, len(classes))], dim=1)
        scorer.weights[:, k], scorer.biases[k] = white[k].as_linear(directions)

    scored = (
        [each[k].clone() for each in scorer.given(patches[None], distances[sample])]
        for (k, sample), patches in zip(members, read(samples), strict=True)
    )
    return scorer, Scores(*map(torch.cat, zip(*scored, strict=True)))


def _classifier(bags: _Bags) -> Tensor:
    """Multiple-instance learning from image labels: the direction that best helps the distance."""
    is_defect = bags.labels > 0
    weights = torch.zeros(bags.patches.shape[2], requires_grad=True)
    bias = torch.zeros(1, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights, bias], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = (bags.patches @ weights + bags.distances).logsumexp(dim=1) + bias
        errors = functional.softplus(logits[~is_defect]), functional.softplus(-logits[is_defect])
        total = (
            errors[0].mean() + errors[1].mean() + PENALTY * weights.square().sum() / is_defect.sum()
        )
        total.backward()
        return total

    optimiser.step(loss)
    return weights.detach()


def _kinds(bags: _Bags, classes: int) -> list[Tensor]:
    """The mean direction of each kind's most distant patches. One with no image has none."""
    worst = functional.normalize(bags.patches[:, :TOP].mean(dim=1), dim=1)
    return [
        functional.normalize(worst[bags.labels == k].sum(dim=0), dim=0) for k in range(1, classes)
    ]
