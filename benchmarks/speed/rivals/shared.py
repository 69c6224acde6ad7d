"""What every rival serves, and how it is told."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from demur.bundle.folder import read_bundle
from demur.images.decoding import decode
from demur.inference.answers import Answer
from demur.inference.predictor import Predictor
from demur.tensors import Pixels

TOP_K = 5
JOB_VARIABLE = "BENCHMARK_JOB"


class Tuning(BaseModel, frozen=True):
    workers: int
    threads: int
    batch: int = 1  # A larger batch waits for a millisecond, the least that Mosec allows.

    def __str__(self) -> str:
        return f"{self.workers}×{self.threads}, batch {self.batch}"


class Job(BaseModel):
    bundle: Path
    tuning: Tuning
    port: int


def given_job() -> Job:
    """From the environment, which a server's workers inherit."""
    return Job.model_validate_json(os.environ[JOB_VARIABLE])


class Model:
    def __init__(self, bundle: Path, threads: int) -> None:
        self.predictor = Predictor(read_bundle(bundle), device="cpu", threads=threads)

    def decode(self, file: bytes) -> Pixels:
        return decode(file, self.predictor.manifest.decode)

    def answer(self, images: Sequence[Pixels]) -> list[Answer]:
        predictions = self.predictor.predict(np.stack(images))
        return [Answer.of(each, self.predictor, TOP_K, members=False) for each in predictions]
