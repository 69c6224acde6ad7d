"""The thesis's figure 5.1: doubt while a six turns through a full circle."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import entropy

from demur.data.arrays import array_samples
from demur.data.samples import Sample
from demur.images.decoding import DecodeRule
from demur.tensors import Floats

ANGLES = np.arange(0, 361, 5)
MARKED = ANGLES % 30 == 0


def rotations(digit: Sample, rule: DecodeRule) -> list[Sample]:
    image = Image.fromarray(digit.pixels(rule)[..., 0])
    turned = [np.asarray(image.rotate(float(a), Image.Resampling.BILINEAR)) for a in ANGLES]
    return array_samples(turned, [digit.label] * len(ANGLES))


def draw_rotation(probabilities: Mapping[str, Floats], file: Path) -> None:
    """Each method's entropy, and below it the digit that the method answers."""
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    doubt, answers = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    for row, (name, each) in enumerate(probabilities.items()):
        [line] = doubt.plot(ANGLES, entropy(each, axis=1), label=name)
        for angle, digit in zip(ANGLES[MARKED], each[MARKED].argmax(axis=1), strict=True):
            answers.text(angle, row, str(digit), color=line.get_color(), ha="center", va="center")
    doubt.set(ylabel="Entropy (nats)", ylim=(0, np.log(10)))
    doubt.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(probabilities), frameon=False)
    answers.set(xlabel="Degrees by which a six is turned", xticks=ANGLES[MARKED], frame_on=False)
    answers.set(ylabel="Answer", yticks=[], ylim=(len(probabilities) - 0.5, -0.5))
    figure.savefig(file, dpi=90, metadata={"Software": None})
