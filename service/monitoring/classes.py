"""Label values for predicted classes: a bounded number, however many classes a model has."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from service.core.arrays import Integers

MAX_NAMED = 30
OTHER = "(other)"


class ClassLabels:
    """Names the classes most often predicted on the calibration images, and pools the rest."""

    def __init__(self, classes: Sequence[str], predicted: Integers) -> None:
        counts = np.bincount(predicted, minlength=len(classes))
        named = set(np.argsort(-counts, kind="stable")[:MAX_NAMED].tolist())
        self.by_index = [name if index in named else OTHER for index, name in enumerate(classes)]
        images = Counter(self.by_index[index] for index in predicted)
        self.calibration_shares = {label: images[label] / len(predicted) for label in self.by_index}
