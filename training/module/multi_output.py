"""The multi-output module of Cogneaux (2024): its layers, hyper-parameters and training."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.inference.devices import DeviceChoice
from demur.terminal import track
from demur.training.backbones.backbone import Backbone, torch_device
from demur.training.graph.editing import output_width, parameter_count
from demur.training.module.decomposition import mixture_nll
from demur.training.options import HeadOptions
from demur.training.splits import Splits

AUTO_HEADS = (3, 5, 10)
USUAL_HEADS = 5  # With too few images to choose, and for the thesis, which does not.
MIN_WIDTH = 8  # Narrower heads, as with two classes, lose all their ReLUs too easily.
FOLD_WIDTH = 12
PASSES = 50  # Over the examples, for all heads together, without early stopping.
STEPS = (200, 3000)  # The fewest and the most.


class MultiOutputModule(nn.Module):
    """M input heads → one shared layer → M output heads. As published, `width` is K."""

    def __init__(self, features: int, classes: int, heads: int, width: int | None = None) -> None:
        super().__init__()
        width = width or classes
        self.heads, self.classes = heads, classes
        self.inputs = nn.Linear(features, heads * width)
        self.shared = nn.Sequential(
            nn.ReLU(), nn.Linear(heads * width, heads * width), nn.ReLU(), nn.Dropout(0.3)
        )
        self.outputs = nn.Linear(heads * width, heads * classes)
        nn.init.normal_(self.inputs.weight, std=math.sqrt(2 / width))  # Kaiming, fan-out.
        nn.init.zeros_(self.inputs.bias)

    def forward(self, features: Tensor) -> Tensor:
        """One example for all heads, as in inference: (N, l) → (N, M, K)."""
        return self._logits(self.inputs(features))

    def forward_each(self, features: Tensor) -> Tensor:
        """An example for each head, as in training: (N, M, l) → (N, M, K)."""
        weights = self.inputs.weight.unflatten(0, (self.heads, -1))
        encoded = torch.einsum("nml,mwl->nmw", features, weights).flatten(1)
        return self._logits(encoded + self.inputs.bias)

    def _logits(self, encoded: Tensor) -> Tensor:
        logits: Tensor = self.outputs(self.shared(encoded))
        return logits.reshape(-1, self.heads, self.classes)


def module_size(features: int, classes: int, heads: int, width: int) -> int:
    hidden = heads * width
    return hidden * (features + 1) + (hidden + heads * classes) * (hidden + 1)


@dataclass(frozen=True)
class Recipe:
    heads: int
    width: int
    tuples: int = 128  # In a batch; a tuple has an example for each head.
    learning_rate: float = 3e-3
    weight_decay: float = 0.0
    min_steps: int = 50  # In an epoch, so that patience means something on small data.
    max_epochs: int = 200
    patience: int = 10
    min_gain: float = 1e-4  # A validation NLL that falls by less is no better.
    # A ReLU on the features, in place of standardising them. It discards half of a transformer's.
    rectify: bool = False
    calibrated: bool = True  # Fit the members' temperatures, weights and agreement.
    corrupted_copies: bool = True  # Learn from them too.
    early_stopping: bool = True  # Without it, training never looks at the validation images.


def choose_recipes(options: HeadOptions, backbone: Backbone, splits: Splits) -> list[Recipe]:
    """One for each number of heads that is worth a try."""
    automatic = (USUAL_HEADS,) if splits.folds or options.recipe == "thesis" else AUTO_HEADS
    counts = automatic if options.heads == "auto" else (options.heads,)
    classes = len(backbone.classes)
    if options.recipe == "thesis":
        colour = backbone.preprocessing.rule.channels == 3
        return [thesis_recipe(heads, classes, colour) for heads in counts]
    features, size = output_width(backbone.graph, "features"), parameter_count(backbone.graph)
    if splits.folds:
        return [
            replace(
                default_recipe(
                    heads, features, max(classes, FOLD_WIDTH), size // len(splits.folds)
                ),
                tuples=64,
                learning_rate=0.15 / math.sqrt(features),
                weight_decay=1.0,
                corrupted_copies=not options.no_corrupted_copies,
                early_stopping=False,
            )
            for heads in counts
        ]
    recipes = [default_recipe(heads, features, classes, size) for heads in counts]
    return [replace(each, corrupted_copies=not options.no_corrupted_copies) for each in recipes]


def default_recipe(heads: int, features: int, classes: int, backbone_size: int) -> Recipe:
    """The heads are as wide as published while the module stays small beside the backbone."""
    budget = max(250_000, backbone_size // 10)
    widths = range(max(classes, MIN_WIDTH), MIN_WIDTH, -1)
    fitting = (w for w in widths if module_size(features, classes, heads, w) <= budget)
    return Recipe(heads, next(fitting, MIN_WIDTH))


def thesis_recipe(heads: int, classes: int, colour: bool) -> Recipe:
    """The thesis's settings for CIFAR on colour images, and for MNIST on grey ones."""
    return Recipe(
        heads,
        width=classes,
        tuples=16,
        learning_rate=1e-4 if colour else 5e-4,
        weight_decay=5e-4 if colour else 0.0,
        min_steps=1,
        min_gain=0.0,
        rectify=True,
        calibrated=False,
        corrupted_copies=False,
    )


@dataclass(frozen=True)
class Examples:
    features: Tensor  # (N, l), as the module takes them.
    backbone_logits: Tensor  # (N, K)
    labels: Tensor  # (N,)


def train_module(
    train: Examples,
    validation: Examples,
    class_weights: Tensor,
    recipe: Recipe,
    choice: DeviceChoice = "auto",
) -> MultiOutputModule:
    device = torch_device(choice)
    train, validation = (
        Examples(*(tensor.to(device) for tensor in vars(part).values()))
        for part in (train, validation)
    )
    class_weights = class_weights.to(device)
    module = MultiOutputModule(
        train.features.shape[1], len(class_weights), recipe.heads, recipe.width
    ).to(device)
    if recipe.early_stopping:
        _train_until_no_gain(module, train, validation, class_weights, recipe)
    else:
        _train_on_schedule(module, train, class_weights, recipe)
    return module.cpu().eval()


def _train_on_schedule(
    module: MultiOutputModule, train: Examples, class_weights: Tensor, recipe: Recipe
) -> None:
    """For a fold, whose held-out images calibrate too, and so may not choose when to stop."""
    nn.init.normal_(module.inputs.weight, std=1 / math.sqrt(module.inputs.in_features))
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=recipe.weight_decay, fused=True)
    examples, (fewest, most) = len(train.labels), STEPS
    steps = min(most, max(fewest, PASSES * examples // (recipe.tuples * recipe.heads)))
    batches = torch.randint(examples, (steps, recipe.tuples, recipe.heads))
    for step, rows in enumerate(batches.to(train.labels.device)):
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * (1 - step / steps)
        _step(module, optimiser, train, rows, class_weights)


def _step(
    module: MultiOutputModule,
    optimiser: torch.optim.Optimizer,
    train: Examples,
    rows: Tensor,
    class_weights: Tensor,
) -> None:
    logits = module.forward_each(train.features[rows]).flatten(0, 1)
    mean = functional.cross_entropy(logits, train.labels[rows].flatten(), class_weights)
    optimiser.zero_grad()
    (module.heads * mean).backward()  # The sum of the heads' cross-entropies.
    optimiser.step()


def _train_until_no_gain(
    module: MultiOutputModule,
    train: Examples,
    validation: Examples,
    class_weights: Tensor,
    recipe: Recipe,
) -> None:
    """Leaves the weights of the epoch with the best validation NLL."""
    optimiser = torch.optim.Adam(
        module.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    best_nll, best_epoch, best_state = math.inf, 0, deepcopy(module.state_dict())
    for epoch in track(range(recipe.max_epochs), f"Training {recipe.heads} heads"):
        module.train()
        for rows in deal_epoch(len(train.labels), recipe).to(train.labels.device):
            _step(module, optimiser, train, rows, class_weights)
        nll = _validation_nll(module.eval(), validation, class_weights)
        if nll < best_nll - recipe.min_gain:
            best_nll, best_epoch, best_state = nll, epoch, deepcopy(module.state_dict())
        elif epoch - best_epoch >= recipe.patience:
            break
    module.load_state_dict(best_state)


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
