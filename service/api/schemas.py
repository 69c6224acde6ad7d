"""The shapes of the responses."""

from typing import Self

from pydantic import BaseModel, Field

from service.api.problems import Problem
from service.core.answers import Answer
from service.core.devices import Device
from service.core.images import DecodeRule
from service.core.predictor import Predictor
from service.core.promises import SCOPE, Promises


class Failure(BaseModel):
    error: Problem


class BatchAnswer(BaseModel):
    results: list[Answer | Failure] = Field(description="In the order sent.")


class ModelInfo(BaseModel):
    model: str
    device: Device
    classes: list[str]
    input: DecodeRule
    members: list[str]
    promises: Promises
    calibration_images: int
    scope: str = Field(description="When the promises hold.")
    caveats: list[str] = Field(description="What weakens them for this bundle.")

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        manifest = predictor.manifest
        return cls(
            model=predictor.id,
            device=predictor.device,
            classes=manifest.classes,
            input=manifest.decode,
            members=manifest.members,
            promises=predictor.promises,
            calibration_images=len(predictor.calibration.rows),
            scope=SCOPE,
            caveats=manifest.caveats,
        )


class Status(BaseModel):
    status: str = "ok"
