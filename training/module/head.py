"""Everything between the backbone and the graph's outputs, as one torch module."""

import torch
from torch import Tensor, nn

from service.core.outputs import OUTPUT_NAMES, Outputs
from training.module.damage import Damage
from training.module.heads import MultiOutputModule
from training.module.mixture import Mixture
from training.module.novelty import COMPONENTS, Novelty, Score
from training.module.uncertainty import decompose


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


class Senses(nn.Module):
    """What is learnt from the training images, whatever the number of heads."""

    def __init__(
        self,
        prepare: nn.Module,
        last_layer: nn.Module | None,
        novelty: Novelty,
        damage: Damage | None,
    ) -> None:
        super().__init__()
        self.prepare = prepare
        self.last_layer = last_layer
        self.novelty = novelty
        self.damage = damage

    def logits(self, features: Tensor, own: Tensor) -> Tensor:
        """The backbone's, for the data's classes."""
        logits: Tensor = own if self.last_layer is None else self.last_layer(features)
        return logits

    def signs(self, features: Tensor, logits: Tensor, early: Tensor) -> Tensor:
        """(N, S): the OOD components, then any damage."""
        components: Tensor = self.novelty(features, logits, early)
        if self.damage is None:
            return components
        damage = self.damage(self.novelty.early_layers.whiten(early))
        return torch.cat([components, damage[:, None]], dim=1)


class Evidence(nn.Module):
    """All that is learnt from the training images."""

    def __init__(self, senses: Senses, module: MultiOutputModule) -> None:
        super().__init__()
        self.senses = senses
        self.module = module

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> tuple[Tensor, Tensor]:
        """The members' logits (N, M+1, K), the backbone's last, and the signs (N, S)."""
        logits = self.senses.logits(features, logits)
        members = torch.cat([self.module(self.senses.prepare(features)), logits[:, None]], dim=1)
        return members, self.senses.signs(features, logits, early)


class Judgement(nn.Module):
    """What is learnt from the validation images: how to weigh the evidence."""

    def __init__(self, mixture: Mixture, score: Score) -> None:
        super().__init__()
        self.mixture = mixture
        self.score = score

    def forward(self, members: Tensor, signs: Tensor) -> tuple[Tensor, ...]:
        """The graph's outputs, in the order of `OUTPUT_NAMES`."""
        logits, weights = self.mixture(members, signs)
        ood = self.score(signs[:, : len(COMPONENTS)])
        return *decompose(logits, weights), weights, *ood, members[:, -1]


class UncertaintyHead(nn.Module):
    def __init__(self, evidence: Evidence, judgement: Judgement) -> None:
        super().__init__()
        self.evidence = evidence
        self.judgement = judgement

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = self.judgement(*self.evidence(features, logits, early))
        return outputs


@torch.no_grad()
def outputs_of(module: UncertaintyHead | Judgement, *inputs: Tensor) -> Outputs:
    values = (tensor.numpy() for tensor in module(*inputs))
    return Outputs(**dict(zip(OUTPUT_NAMES, values, strict=True)))
