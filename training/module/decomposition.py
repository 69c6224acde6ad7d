"""The members' mixture and its entropy. All work from log-softmax, so huge logits give no NaN."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional


class Decomposition(NamedTuple):
    probabilities: Tensor  # (N, K)
    member_probabilities: Tensor  # (N, M, K)
    total: Tensor  # (N,), and so are the rest.
    mean_entropy: Tensor
    mean_kl: Tensor
    variance: Tensor


def decompose(logits: Tensor, weights: Tensor) -> Decomposition:
    """H(p̄) = Σ wₘ H(pᵐ) + Σ wₘ KL(pᵐ ‖ p̄), in nats, for logits (N, M, K), weights (N, M)."""
    log_members = logits.log_softmax(dim=2)
    log_mean = _log_mixture(log_members, weights).clamp(max=0)
    members, mean = log_members.exp(), log_mean.exp()
    entropies = -(members * log_members).sum(dim=2)
    divergences = (members * (log_members - log_mean[:, None])).sum(dim=2)
    deviations = (members - mean[:, None]).square().sum(dim=2)
    return Decomposition(
        probabilities=mean,
        member_probabilities=members,
        total=(mean * log_mean).sum(dim=1).abs(),
        mean_entropy=(entropies * weights).sum(dim=1).abs(),
        mean_kl=(divergences * weights).sum(dim=1).clamp(min=0),
        variance=(deviations * weights).sum(dim=1),
    )


def mean_of_folds(logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """(F, N, M, K) and (F, N, M) → the M members whose mixture is the mean of the F mixtures."""
    weighted = logits.log_softmax(dim=3) + weights.log()[..., None]
    return weighted.logsumexp(dim=0), weights.mean(dim=0)


def shrink(logits: Tensor, weights: Tensor, kept: Tensor) -> Tensor:
    """Members (N, M, K) that keep the share `kept` (N,) of their distance from their mixture.

    The mixture itself stays as it was.
    """
    log_members, kept = logits.log_softmax(dim=2), kept.clamp(1e-3, 1 - 1e-3)[:, None, None]
    log_mean = _log_mixture(log_members, weights)[:, None]
    own, common = log_members + kept.log(), log_mean + (1 - kept).log()
    larger = own.maximum(common)
    return larger + ((own - larger).exp() + (common - larger).exp()).log()


def mixture_nll(
    logits: Tensor, weights: Tensor, labels: Tensor, class_weights: Tensor | None = None
) -> Tensor:
    """The NLL of the mean of the softmaxes, for logits (N, M, K), weights (N, M), labels (N,)."""
    log_mean = _log_mixture(logits.log_softmax(dim=2), weights)
    return functional.nll_loss(log_mean, labels, class_weights)


def _log_mixture(log_members: Tensor, weights: Tensor) -> Tensor:
    return (log_members + weights.log()[..., None]).logsumexp(dim=1)
