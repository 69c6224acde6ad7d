"""An answer as its reader gets it: over HTTP, from the command line and in Python."""

from typing import Self

from pydantic import BaseModel, Field

from demur.inference.explanation import Explanation
from demur.inference.predictor import Prediction, Predictor

_NULL_WITH_ONE_CLASS = dict.fromkeys(
    ("confidence", "probabilities", "prediction_set", "uncertainty", "members")
)


class ClassProbability(BaseModel):
    label: str = Field(description="The name of the class.")
    index: int = Field(description="Its position among the model's classes, from 0.")
    probability: float = Field(
        description="The probability that the image is of this class, from 0 to 1."
    )


class MemberAnswer(BaseModel):
    name: str = Field(
        description="Which member of the ensemble this is, such as `head_1` or `backbone`."
    )
    weight: float = Field(description="For this image: the backbone's falls as damage grows.")
    probabilities: list[float] = Field(description="For every class, in the order of `index`.")


class Uncertainty(BaseModel):
    total: float = Field(
        description="The entropy of the full `probabilities`, in nats: `mean_entropy + mean_kl`."
    )
    mean_entropy: float = Field(
        description="The members' weighted mean entropy. The ensemble literature reads it as "
        "aleatoric uncertainty; section 4.2 of Cogneaux's thesis, as epistemic."
    )
    mean_kl: float = Field(
        description="The members' weighted mean KL divergence from their mean. It is large for an "
        "image that is both unfamiliar and in doubt. The ensemble literature reads it as epistemic "
        "uncertainty; section 4.2 of the thesis, as aleatoric."
    )
    variance: float = Field(description="The members' weighted variance, summed over classes.")


class Answer(BaseModel):
    """What the model says of one image. Act on it when `defer` is false.

    With one class, as in an inspection from good parts alone, what is about probabilities is null.
    """

    label: str = Field(description="The most probable class.")
    index: int = Field(description="Its position among the model's classes.")
    confidence: float | None = Field(description="The probability of `label`.")
    probabilities: list[ClassProbability] | None = Field(description="Most probable first.")
    prediction_set: list[str] | None = Field(
        description="Holds the true class at the promised coverage, for familiar traffic. Null in "
        "an inspection that promises none."
    )
    uncertainty: Uncertainty | None = Field(
        description="How unsure the model is of the class, and how much its members disagree. "
        "Null with one class."
    )
    ood: bool = Field(
        description="The image is unlike those that the model knows, or unlike the good parts."
    )
    ood_score: float = Field(description="Higher is more foreign. Familiar images average 1.")
    ood_p_value: float = Field(
        description="About the share of calibration images that look at least as foreign."
    )
    defer: bool = Field(description="A person should look.")
    reasons: list[str] = Field(
        description="Why: any of `ood`, `low_confidence`, `possible_miss`, `possible_escape` and "
        "`class_needs_review`."
    )
    model: str = Field(description="The name, and a hash of the graph and thresholds in force.")
    members: list[MemberAnswer] | None = Field(
        None,
        description="Only when `members` is asked for.",
        exclude_if=lambda value: value is None,
    )
    capture_id: str | None = Field(
        None,
        description="Only when the image was captured. `/feedback` takes it.",
        exclude_if=lambda value: value is None,
    )
    explanation: Explanation | None = Field(
        None,
        description="Only when `explain` is asked for.",
        exclude_if=lambda value: value is None,
    )

    @classmethod
    def of(
        cls, prediction: Prediction, predictor: Predictor, top_k: int | None, members: bool
    ) -> Self:
        classes = predictor.manifest.classes
        ranking = (-prediction.probabilities).argsort(kind="stable")[:top_k].tolist()
        probabilities = prediction.probabilities.tolist()
        fields = vars(prediction)  # In one call, which costs half as much as one for each part.
        has_sets = predictor.promises.has_sets
        return cls.model_validate(
            {
                **fields,
                "label": classes[prediction.index],
                "probabilities": [
                    {"label": classes[i], "index": i, "probability": probabilities[i]}
                    for i in ranking
                ],
                "prediction_set": [classes[i] for i in prediction.prediction_set]
                if has_sets
                else None,
                "uncertainty": fields,
                "ood": prediction.ood,
                "defer": prediction.defer,
                "model": predictor.id,
                "members": _members(prediction, predictor.manifest.members) if members else None,
            }
            | ({} if prediction.has_probabilities else _NULL_WITH_ONE_CLASS)
        )


def _members(prediction: Prediction, names: list[str]) -> list[MemberAnswer]:
    members = zip(names, prediction.member_weights, prediction.member_probabilities, strict=True)
    return [
        MemberAnswer(name=name, weight=float(weight), probabilities=row.tolist())
        for name, weight, row in members
    ]
