"""The images that are most worth a look."""

import numpy as np

from service.core.manifest import Manifest
from training.evaluation.handling import saved, whole_frame
from training.evaluation.results import Example, Examples
from training.evaluation.scores import Scores
from training.evaluation.selection import Selection

_SIDE = 192


def pick_examples(selection: Selection, scores: Scores, manifest: Manifest, count: int) -> Examples:
    grades, entropy = scores.grades["demur"], scores.detectors["demur.entropy"]

    def example(row: int) -> Example:
        sample = selection.samples[row]
        picture = whole_frame(sample, manifest.decode)
        picture.thumbnail((_SIDE, _SIDE))
        return Example(
            name=selection.name_of(sample),
            label=sample.label,
            predicted=manifest.classes[scores.predicted[row]],
            confidence=grades.confidence[row],
            entropy=entropy[row],
            deferred=bool(scores.outcomes.deferred[row]),
            jpeg=saved(picture, "JPEG", quality=92),
        )

    doubted = np.argsort(-entropy, kind="stable")
    surest = np.argsort(-grades.confidence, kind="stable")
    return Examples(
        most_doubted=[example(row) for row in doubted[:count]],
        most_confidently_wrong=[example(row) for row in surest[~grades.right[surest]][:count]],
    )
