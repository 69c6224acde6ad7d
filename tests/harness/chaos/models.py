"""The bundles that a run reloads, and the right answer of each for every good picture."""

import math
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundle.folder import GRAPH, Bundle, read_bundle, write_bundle
from demur.images.decoding import decode
from demur.inference.predictor import Predictor
from tests.harness.files import picture, saved
from tests.harness.server import Server

_TOLERANCE = 1e-4  # Relative, on the OOD score: rounding differs between batch sizes.


def edited(bundle: Bundle, **manifest: Any) -> Bundle:
    return replace(bundle, manifest=bundle.manifest.model_copy(update=manifest))


class Models:
    """Two good bundles that decode differently, so that a mix of the two gives a wrong answer."""

    def __init__(self, original: Path, folder: Path) -> None:
        first = read_bundle(original)
        rule = first.manifest.decode.model_copy(update={"crop": 0.5})
        self._good = [edited(first, name="first"), edited(first, name="second", decode=rule)]
        self.folder = folder
        write_bundle(folder, self._good[0], {})

        kinds = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")
        pictures = [saved(picture((96, 64), seed), kinds[seed % 6]) for seed in range(48)]
        scores = {bundle.manifest.name: _scores(bundle, pictures) for bundle in self._good}
        everything = np.concatenate(list(scores.values()))
        self._scores = {
            file: {name: values[position] for name, values in scores.items()}
            for position, file in enumerate(pictures)
            if all(_is_distinct(values[position], everything) for values in scores.values())
        }
        self.pictures = list(self._scores)

    def is_right(self, file: bytes, answer: dict[str, Any]) -> bool:
        expected = self._scores[file][answer["model"].partition("@")[0]]
        return math.isclose(answer["ood_score"], expected, rel_tol=_TOLERANCE)

    def reload(self, server: Server, turn: int) -> None:
        """In turn: the second model, a damaged file, the first model, a mismatched manifest."""
        bundle = self._good[1 if turn % 4 == 0 else 0]
        if turn % 4 == 3:
            bundle = edited(bundle, classes=[*bundle.manifest.classes, "one too many"])
        write_bundle(self.folder, bundle, {})
        if turn % 4 == 1:
            (self.folder / GRAPH).write_bytes(bundle.graph[:-1])
        server.process.send_signal(signal.SIGHUP)


def _scores(bundle: Bundle, files: list[bytes]) -> list[float]:
    pixels = np.stack([decode(file, bundle.manifest.decode) for file in files])
    return [prediction.ood_score for prediction in Predictor(bundle).predict(pixels)]


def _is_distinct(score: float, everything: Any) -> bool:
    return int(np.isclose(everything, score, rtol=3 * _TOLERANCE, atol=0).sum()) == 1
