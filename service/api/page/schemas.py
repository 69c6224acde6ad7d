"""What the page is told, beyond what the public routes say."""

import base64
from typing import Self

import numpy as np
from pydantic import BaseModel

from service.api.schemas import ModelInfo
from service.core.answers import Answer
from service.core.decisions import Prediction
from service.core.predictor import Predictor

_SHOWN_CLASSES = 5
_BINS = 48


class Overview(BaseModel):
    """The model, and a histogram of its calibration images' OOD scores."""

    info: ModelInfo
    counts: list[int]  # In equal steps from 0 to `highest_score`.
    highest_score: float
    caveats: list[str]  # The bundle's own, and each promise that is not certified.

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        scores = predictor.calibration.rows.ood_score
        highest = 2 * max(1, predictor.promises.ood_rate.threshold)
        counts, _ = np.histogram(scores.clip(0, highest), _BINS, (0, highest))
        return cls(
            info=ModelInfo.of(predictor),
            counts=counts.tolist(),
            highest_score=highest,
            caveats=[*predictor.promises.shortfalls(), *predictor.manifest.caveats],
        )


class Inspection(BaseModel):
    answer: Answer
    spread: list[list[float]]  # For each class in the answer, what each member gives it.
    seen: str  # The model's very input, as the data URL of a PNG.

    @classmethod
    def of(cls, prediction: Prediction, predictor: Predictor, png: bytes) -> Self:
        answer = Answer.of(prediction, predictor, _SHOWN_CLASSES, members=False)
        shown = [entry.index for entry in answer.probabilities]
        return cls(
            answer=answer,
            spread=prediction.member_probabilities.T[shown].tolist(),
            seen=f"data:image/png;base64,{base64.b64encode(png).decode()}",
        )
