"""Trains the multi-output module on cached features."""

import math
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from training.hardware import torch_device
from training.module.heads import MultiOutputModule
from training.module.recipes import Recipe
from training.module.uncertainty import mixture_nll
from training.progress import track


@dataclass(frozen=True)
class Examples:
    features: Tensor  # (N, l), as the module takes them.
    backbone_logits: Tensor  # (N, K)
    labels: Tensor  # (N,)


def train_module(
    train: Examples, validation: Examples, class_weights: Tensor, recipe: Recipe
) -> MultiOutputModule:
    """Returns the weights of the epoch with the best validation NLL."""
    device = torch_device()
    train, validation = (
        Examples(*(tensor.to(device) for tensor in vars(part).values()))
        for part in (train, validation)
    )
    class_weights = class_weights.to(device)
    module = MultiOutputModule(
        train.features.shape[1], len(class_weights), recipe.heads, recipe.width
    ).to(device)
    optimiser = torch.optim.Adam(
        module.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    best_nll, best_epoch, best_state = math.inf, 0, deepcopy(module.state_dict())
    for epoch in track(range(recipe.max_epochs), f"Training {recipe.heads} heads"):
        module.train()
        for rows in deal_epoch(len(train.labels), recipe).to(device):
            logits = module.forward_each(train.features[rows]).flatten(0, 1)
            mean = functional.cross_entropy(logits, train.labels[rows].flatten(), class_weights)
            optimiser.zero_grad()
            (recipe.heads * mean).backward()  # The sum of the heads' cross-entropies.
            optimiser.step()
        nll = _validation_nll(module.eval(), validation, class_weights)
        if nll < best_nll - recipe.min_gain:
            best_nll, best_epoch, best_state = nll, epoch, deepcopy(module.state_dict())
        elif epoch - best_epoch >= recipe.patience:
            break
    module.load_state_dict(best_state)
    return module.cpu().eval()


def deal_epoch(examples: int, recipe: Recipe) -> Tensor:
    """(steps, tuples, M): the shuffled examples, dealt out so that each head gets its own."""
    per_step = recipe.tuples * recipe.heads
    steps = max(recipe.min_steps, examples // per_step)
    shuffles = [torch.randperm(examples) for _ in range(math.ceil(steps * per_step / examples))]
    return torch.cat(shuffles)[: steps * per_step].reshape(steps, recipe.tuples, recipe.heads)


@torch.no_grad()
def _validation_nll(
    module: MultiOutputModule, validation: Examples, class_weights: Tensor
) -> float:
    """Of the members with equal weights: the backbone's weight is not fitted yet."""
    members = torch.cat([module(validation.features), validation.backbone_logits[:, None]], dim=1)
    weights = members.new_full((module.heads + 1,), 1 / (module.heads + 1))
    return float(mixture_nll(members, weights, validation.labels, class_weights))
