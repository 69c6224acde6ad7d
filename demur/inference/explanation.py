"""Why an image got its answer: the parts of its OOD score, its neighbours, and a heat map."""

import base64
import io
import math
import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field

from demur.bundle.folder import Bundle
from demur.images.decoding import to_image
from demur.inference.engine import Engine
from demur.tensors import Floats, Integers, Pixels, from_npz

NEIGHBOURS = 5
FIRES_FROM = -math.log(0.05)
HEAT_SIDE = 56
SHARPNESS = 4  # How closely the evidence of a channel's maximum stays around that maximum.

_MEANINGS = {
    "energy": "no class finds much evidence in it",
    "mahalanobis": "its content is unusual for every class",
    "early_layers": "its light, colour, sharpness or grain is unusual, as from another camera",
    "nearest_neighbour": "no training image resembles it",
}
_HEAT_COLOUR = (255, 64, 0)


class OodComponent(BaseModel):
    name: str
    score: float = Field(description="−log of the share of familiar images that are as extreme.")
    fired: bool = Field(description="It is a reason for `ood`.")
    meaning: str = Field(description="What a high score says of an image.")


class Neighbour(BaseModel):
    label: str
    similarity: float = Field(description="The cosine of their features: 1 is the same image.")
    name: str | None = Field(description="Its folder and file, after a fit with `--thumbnails`.")
    thumbnail: str | None = Field(description="A data URL, after a fit with `--thumbnails`.")


class HeatMap(BaseModel):
    values: list[list[float]] = Field(
        description="Rows over the model's input: 1 where `label` has most evidence, 0 least."
    )
    image: str = Field(description="The model's input with those values on it, as a data URL.")


class Explanation(BaseModel):
    summary: str
    ood_components: list[OodComponent] = Field(description="The highest score first.")
    neighbours: list[Neighbour] = Field(description="The nearest training images, if stored.")
    heat_map: HeatMap | None = Field(description="Null if the bundle or its backbone has none.")


@dataclass(frozen=True)
class ExplanationData:
    """`explanation.npz`, for B training images, K classes, l features and P pooled maps."""

    outputs: Pixels  # Protobuf that, appended to the graph, makes it give `features` and the maps.
    maps: NDArray[np.str_]  # (P,): their tensors.
    columns: Integers  # (P,): where each map's channels start among the features.
    is_maximum: NDArray[np.bool_]  # (P,): it is pooled by its maximum, and not its mean.
    weights: Floats  # (K, l): from centred features to centred logits.
    centre: Floats  # (l,)
    directions: Floats  # (B, ≤ l): unit vectors of the penultimate features.
    labels: Integers  # (B,)
    digests: Pixels  # (B, 16): by which an update finds each image again.
    names: NDArray[np.str_]  # (B,), or empty.
    thumbnails: NDArray[np.bytes_]  # (B,), or empty.


class Explainer:
    """It opens a session of its own on the CPU, at the first question."""

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        self._bundle = bundle
        self._threads = threads
        self._opening = threading.Lock()
        self._opened: tuple[Engine, ExplanationData | None] | None = None

    def explain(self, pixels: Pixels, index: int, ood: bool) -> Explanation:
        """Of one image (height, width, channels), which was answered with the class `index`."""
        engine, evidence = self._open()
        values = {name: rows[0] for name, rows in engine.run(pixels[np.newaxis]).items()}
        manifest = self._bundle.manifest
        components = _components(manifest.ood_components, values["ood_components"], ood)
        neighbours, heat_map = [], None
        if evidence:
            neighbours = _neighbours(evidence, values["features"], manifest.classes)
        if evidence and len(evidence.maps):
            heat = class_evidence(evidence, [values[name] for name in evidence.maps], index)
            heat_map = HeatMap(values=heat.round(2).tolist(), image=_overlay(pixels, heat))
        reasons = "; ".join(each.meaning for each in components if each.fired)
        return Explanation(
            summary=f"It looks foreign: {reasons}." if ood else "It does not look foreign.",
            ood_components=components,
            neighbours=neighbours,
            heat_map=heat_map,
        )

    def _open(self) -> tuple[Engine, ExplanationData | None]:
        with self._opening:
            if self._opened is None:
                stored = self._bundle.explanation
                evidence = ExplanationData(**from_npz(stored)) if stored else None
                graph = self._bundle.graph + (evidence.outputs.tobytes() if evidence else b"")
                self._opened = Engine(graph, "cpu", 1, self._threads), evidence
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


def _neighbours(evidence: ExplanationData, features: Floats, classes: list[str]) -> list[Neighbour]:
    directions = evidence.directions.astype(np.float32)  # In fp16, they are not quite of length 1.
    penultimate = features[: directions.shape[1]]
    lengths = np.linalg.norm(directions, axis=1) * np.linalg.norm(penultimate)
    cosines = directions @ penultimate / lengths.clip(min=1e-15)
    shown = len(evidence.names) > 0
    return [
        Neighbour(
            label=classes[evidence.labels[i]],
            similarity=min(1, cosines[i]),
            name=(str(evidence.names[i]) or None) if shown else None,
            thumbnail=(evidence.thumbnails[i].decode() or None) if shown else None,
        )
        for i in np.argsort(-cosines)[:NEIGHBOURS]
    ]


def class_evidence(evidence: ExplanationData, maps: list[Floats], index: int) -> Floats:
    """Maps (C, H, W) → (HEAT_SIDE, HEAT_SIDE) in 0…1: class activation maps (Zhou et al., 2016).

    A channel's maximum adds to the logit from a few positions only, and is credited to those.
    """
    heat = np.zeros((HEAT_SIDE, HEAT_SIDE))
    for planes, start, is_maximum in zip(maps, evidence.columns, evidence.is_maximum, strict=True):
        channels = slice(start, start + len(planes))
        weights, planes = evidence.weights[index, channels], planes.astype(np.float32)
        if is_maximum:
            weights = weights * (planes.max(axis=(1, 2)) - evidence.centre[channels])
            planes = planes - planes.min(axis=(1, 2), keepdims=True)
            planes = (planes / planes.max(axis=(1, 2), keepdims=True).clip(1e-20)) ** SHARPNESS
            planes /= planes.mean(axis=(1, 2), keepdims=True).clip(1e-20)
        layer = Image.fromarray(np.tensordot(weights, planes, 1).astype(np.float32))
        heat += np.asarray(layer.resize(heat.shape, Image.Resampling.BILINEAR))
    return np.asarray((heat - heat.min()) / max(1e-20, float(np.ptp(heat))))


def _overlay(pixels: Pixels, heat: Floats) -> str:
    """Only what stands out from the image's usual evidence is coloured."""
    image, usual = to_image(pixels).convert("RGB"), float(np.median(heat))
    opacity = 0.7 * ((heat - usual) / max(1e-20, 1 - usual)).clip(0) ** 1.5
    mask = Image.fromarray((255 * opacity).astype(np.uint8))
    image.paste(_HEAT_COLOUR, mask=mask.resize(image.size, Image.Resampling.BICUBIC))
    return data_url(image)


def data_url(image: Image.Image, quality: int = 90) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
