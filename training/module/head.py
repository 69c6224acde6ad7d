"""Everything between the backbone and the graph's outputs, as one torch module."""

import torch
from torch import Tensor, nn

from service.core.outputs import OUTPUT_NAMES, Outputs
from training.module.heads import MultiOutputModule
from training.module.novelty import Novelty, Surprise
from training.module.temperatures import Mixture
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


class Evidence(nn.Module):
    """What is learnt from the training images."""

    def __init__(
        self,
        prepare: nn.Module,
        last_layer: nn.Module | None,
        module: MultiOutputModule,
        novelty: Novelty,
    ) -> None:
        super().__init__()
        self.prepare = prepare
        self.last_layer = last_layer
        self.module = module
        self.novelty = novelty

    def forward(self, features: Tensor, logits: Tensor, early: Tensor) -> tuple[Tensor, Tensor]:
        """The members' logits (N, M+1, K), the backbone's last, and the OOD components (N, C)."""
        if self.last_layer is not None:
            logits = self.last_layer(features)
        members = torch.cat([self.module(self.prepare(features)), logits[:, None]], dim=1)
        return members, self.novelty(features, logits, early)


class Judgement(nn.Module):
    """What is learnt from the validation images: how to weigh the evidence."""

    temperatures: Tensor
    weights: Tensor

    def __init__(self, mixture: Mixture, surprise: Surprise) -> None:
        super().__init__()
        self.register_buffer("temperatures", mixture.temperatures)
        self.register_buffer("weights", mixture.weights)
        self.surprise = surprise

    def forward(self, members: Tensor, components: Tensor) -> tuple[Tensor, ...]:
        """The graph's outputs, in the order of `OUTPUT_NAMES`."""
        decomposition = decompose(members / self.temperatures[:, None], self.weights)
        surprises = self.surprise(components)
        return *decomposition, surprises.mean(dim=1), surprises, members[:, -1]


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
