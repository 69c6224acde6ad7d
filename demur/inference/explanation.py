"""Why an image got its answer: the reasons, its OOD score's parts, its neighbours, any regions."""

import base64
import io
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field

from demur.bundle.folder import Bundle
from demur.images.decoding import DecodeRule, ImageLike, frame_size, to_image
from demur.inference.engine import Engine
from demur.inference.regions import Region, draw_regions, find_regions
from demur.promises.definitions import DecisionRule
from demur.promises.rates import Promises
from demur.tensors import ANOMALY_MAP, Floats, Integers, Pixels, from_npz

NEIGHBOURS = 5
NEIGHBOURS_OF_A_CLASS = 3
RIVAL = 0.1  # A class this probable is one that the model is torn about.
FIRES_FROM = -math.log(0.05)

_MEANINGS = {
    "energy": "no class finds much evidence in it",
    "mahalanobis": "its content is unusual for every class",
    "early_layers": "its light, colour, sharpness or grain is unusual, as from another camera",
    "nearest_neighbour": "no training image resembles it",
    "marked_foreign": "it resembles images that reviewers marked as foreign",
    "patch_distance": "a place on it is unlike anything on the good parts",
    "patch_classifier": "a place on it resembles the labelled defects",
}
_HEAT_COLOUR = (255, 64, 0)


class OodComponent(BaseModel):
    name: str = Field(
        description="Which part of `ood_score` this is, such as `energy` or `nearest_neighbour`."
    )
    score: float = Field(description="−log of the share of familiar images that are as extreme.")
    fired: bool = Field(description="It is a reason for `ood`.")
    meaning: str = Field(description="What a high score says of an image.")


class Neighbour(BaseModel):
    label: str = Field(description="The class of this training image.")
    similarity: float = Field(description="The cosine of their features: 1 is the same image.")
    name: str | None = Field(description="Its folder and file, after a fit with `--thumbnails`.")
    thumbnail: str | None = Field(description="A data URL, after a fit with `--thumbnails`.")


class Candidate(BaseModel):
    label: str = Field(description="The name of a class that the image may be of.")
    probability: float = Field(
        description="The probability that the image is of this class, from 0 to 1."
    )
    neighbours: list[Neighbour] = Field(description="Its nearest training images, if stored.")


class HeatMap(BaseModel):
    values: list[list[float]] = Field(
        description="Rows of patches over the model's input: 0 is usual on good parts, 0.5 is the "
        "threshold of `ood`, and 1 is twice that or more."
    )
    image: str = Field(
        description="The model's input with those values and the regions on it, as a data URL."
    )


class Explanation(BaseModel):
    summary: str = Field(
        description="A few sentences for a person: whether the image looks foreign or defective, "
        "and any other reason why it is deferred."
    )
    ood_components: list[OodComponent] = Field(description="The highest score first.")
    neighbours: list[Neighbour] = Field(description="The nearest training images, if stored.")
    candidates: list[Candidate] = Field(
        [], description="For a deferred image, the classes in question: the likeliest first."
    )
    heat_map: HeatMap | None = Field(None, description="Only in inspection.")
    regions: list[Region] | None = Field(
        None,
        description="Only in inspection: the strongest first, and none for a part that passes.",
    )


@dataclass(frozen=True)
class ExplanationData:
    """`explanation.npz`, for B training images and l features."""

    outputs: Pixels  # Protobuf that, appended to the graph, makes it give `features`.
    directions: Floats  # (B, ≤ l): unit vectors of the penultimate features.
    labels: Integers  # (B,)
    digests: Pixels  # (B, 16): by which an update finds each image again.
    names: NDArray[np.str_]  # (B,), or empty.
    thumbnails: NDArray[np.bytes_]  # (B,), or empty.

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = from_npz(data)
        return cls(*(arrays[field.name] for field in fields(cls)))


class Explainer:
    """It needs the backbone's features, which only the `engine` of a split graph gives out.

    Given a number of threads instead, it opens its own on the CPU, at the first question.
    """

    def __init__(self, bundle: Bundle, promises: Promises, engine: Engine | int | None) -> None:
        self._bundle = bundle
        self._promises = promises
        self._threshold = promises.ood_rate.threshold
        self._engine = engine
        self._opening = threading.Lock()
        self._opened: tuple[Engine, ExplanationData | None] | None = None

    def explain(
        self, pixels: Pixels, ood: bool, defer: bool, image: ImageLike | None = None
    ) -> Explanation:
        """Of the model's input (height, width, channels), and of any `image` that it came from."""
        engine, evidence = self._open()
        values = {name: rows[0] for name, rows in engine.run(pixels[np.newaxis]).items()}
        manifest = self._bundle.manifest
        components = _components(manifest.ood_components, values["ood_components"], ood)
        unusual = "; ".join(each.meaning for each in components if each.fired)
        look = "defective" if manifest.inspects else "foreign"
        probabilities = values["probabilities"]
        doubts = dict(self._doubts(probabilities, values["ood_score"])) if defer else {}
        nearest = partial(_neighbours, evidence, values, manifest.classes)
        sentences = (
            [f"It looks {look}: {unusual}.", *doubts]
            if ood
            else [*doubts, f"It does not look {look}."]
        )
        explanation = Explanation(
            summary=" ".join(sentences), ood_components=components, neighbours=nearest()
        )
        if defer and len(probabilities) > 1:
            in_question = {int(probabilities.argmax())}.union(*doubts.values())
            explanation.candidates = [
                Candidate(
                    label=manifest.classes[i], probability=probabilities[i], neighbours=nearest(i)
                )
                for i in sorted(in_question, key=lambda i: -probabilities[i])
            ]
        if manifest.inspects:
            anomaly_map, rule = values[ANOMALY_MAP], manifest.decode
            level = min(self._threshold, anomaly_map.max()) if defer else math.inf
            explanation.heat_map = self._heat_map(pixels, anomaly_map, level, rule.whole)
            sent = (rule.whole, frame_size(pixels)) if image is None else (rule, frame_size(image))
            explanation.regions = find_regions(anomaly_map, level, *sent)
        return explanation

    def _doubts(self, probabilities: Floats, ood_score: Floats) -> Iterator[tuple[str, list[int]]]:
        """A sentence for each reason but `ood`, with the other classes that it is about."""
        classes = self._bundle.manifest.classes
        rule = DecisionRule.of(self._promises, classes)
        reasons = rule.reasons(probabilities[np.newaxis], ood_score[np.newaxis])
        top, *others = np.argsort(-probabilities, kind="stable").tolist()
        rivals = [i for i in others[:2] if probabilities[i] >= RIVAL]

        def named(index: int) -> str:
            return f"“{classes[index]}” ({_percent(probabilities[index])})"

        if reasons["low_confidence"][0]:
            state = f"The model leans to {named(top)}, with {named(others[0])} next"
            if rivals:
                state = f"The model is torn between {' and '.join(map(named, [top, *rivals]))}"
            bar = _percent(rule.min_confidence)
            yield f"{state}. It answers alone only from {bar}.", rivals or others[:1]
        for index, least in rule.miss_probabilities.items():
            if index != top and probabilities[index] >= least:
                limit = f"That class must not be missed, so a person looks from {_percent(least)}"
                yield f"It may be {named(index)}. {limit} (--max-miss).", [index]
        if reasons["possible_escape"][0] and rule.inspects:
            yield (
                "It is unusual enough for the limit on escapes (--max-escape) to hold it back.",
                [],
            )
        elif reasons["possible_escape"][0]:
            limit = f"That class must be over {_percent(rule.escape_thresholds[top])} to pass"
            yield f"The model takes it for {named(top)}. {limit} (--max-escape).", others[:1]
        if reasons["class_needs_review"][0]:
            yield (
                f"Every answer of “{classes[top]}” goes to a person, however sure (--accept-only).",
                [],
            )

    def _heat_map(
        self, pixels: Pixels, anomaly_map: Floats, level: float, rule: DecodeRule
    ) -> HeatMap:
        """On a fixed scale, so that a good part stays cool."""
        heat = (anomaly_map / max(2 * self._threshold, 1e-6)).clip(0, 1)
        image, mask = (
            to_image(pixels).convert("RGB"),
            Image.fromarray((140 * heat).astype(np.uint8)),
        )
        image.paste(_HEAT_COLOUR, mask=mask.resize(image.size, Image.Resampling.BICUBIC))
        image = draw_regions(image, find_regions(anomaly_map, level, rule, image.size), image.size)
        return HeatMap(values=heat.astype(float).round(2).tolist(), image=data_url(image))

    def _open(self) -> tuple[Engine, ExplanationData | None]:
        with self._opening:
            if self._opened is None:
                stored = self._bundle.explanation
                evidence = ExplanationData.from_bytes(stored) if stored else None
                if not isinstance(engine := self._engine, Engine):
                    outputs = evidence.outputs.tobytes() if evidence else b""
                    graph = b"".join([*self._bundle.graph_pieces(), outputs])
                    engine = Engine(graph, "cpu", 1, engine)
                self._opened = engine, evidence
            return self._opened


def _components(names: list[str], scores: Floats, ood: bool) -> list[OodComponent]:
    least = min(FIRES_FROM, scores.max())
    return [
        OodComponent(
            name=names[i],
            score=scores[i],
            fired=ood and scores[i] >= least,
            meaning=_MEANINGS[names[i]],
        )
        for i in np.argsort(-scores)
    ]


def _percent(share: float) -> str:
    """Fine enough near the ends to tell a probability from its threshold."""
    return (
        f"{share:.0%}"
        if 0.05 <= share <= 0.9
        else f"{100 * share:.5g}%"
        if share > 0.5
        else f"{100 * share:.2g}%"
    )


def _neighbours(
    evidence: ExplanationData | None,
    values: dict[str, Floats],
    classes: list[str],
    of_class: int | None = None,
) -> list[Neighbour]:
    if evidence is None:
        return []
    directions = evidence.directions.astype(np.float32)  # In fp16, they are not quite of length 1.
    penultimate = values["features"][: directions.shape[1]]
    lengths = np.linalg.norm(directions, axis=1) * np.linalg.norm(penultimate)
    cosines = directions @ penultimate / lengths.clip(min=1e-15)
    order, shown = np.argsort(-cosines), len(evidence.names) > 0
    if of_class is not None:
        order = order[evidence.labels[order] == of_class][:NEIGHBOURS_OF_A_CLASS]
    return [
        Neighbour(
            label=classes[evidence.labels[i]],
            similarity=min(1, cosines[i]),
            name=(str(evidence.names[i]) or None) if shown else None,
            thumbnail=(evidence.thumbnails[i].decode() or None) if shown else None,
        )
        for i in order[:NEIGHBOURS]
    ]


def data_url(image: Image.Image, quality: int = 90) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
