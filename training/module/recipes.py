"""The hyper-parameters: ours, and the published ones."""

from dataclasses import dataclass

from training.backbones.backbone import Backbone
from training.data.splits import Splits
from training.export.graphs import output_width, parameter_count
from training.module.heads import module_size
from training.options import FitOptions

AUTO_HEADS = (3, 5, 10)
USUAL_HEADS = 5  # With too few images to choose, and for the thesis, which does not.
MIN_WIDTH = 8  # Narrower heads, as with two classes, lose all their ReLUs too easily.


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
    rectify: bool = False  # Apply a ReLU to the features; otherwise standardise them.
    robust: bool = True  # Learn from corrupted copies too, and fit temperatures and weights.


def choose_recipes(options: FitOptions, backbone: Backbone, splits: Splits) -> list[Recipe]:
    """One for each number of heads that is worth a try."""
    automatic = (USUAL_HEADS,) if splits.folds or options.recipe == "thesis" else AUTO_HEADS
    counts = automatic if options.heads == "auto" else (options.heads,)
    classes = len(backbone.classes)
    if options.recipe == "thesis":
        colour = backbone.preprocessing.rule.channels == 3
        return [thesis_recipe(heads, classes, colour) for heads in counts]
    features, size = output_width(backbone.graph, "features"), parameter_count(backbone.graph)
    return [default_recipe(heads, features, classes, size) for heads in counts]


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
        robust=False,
    )
