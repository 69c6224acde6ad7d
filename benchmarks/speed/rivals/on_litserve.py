"""LitServe, with base64 in JSON: it takes no raw body."""

import base64
from typing import Any

from litserve import LitAPI, LitServer

from benchmarks.speed.rivals.shared import Model, given_job
from demur.inference.answers import Answer
from demur.tensors import Pixels

JOB = given_job()


class Classifier(LitAPI):  # type: ignore[misc]
    def setup(self, device: str) -> None:
        self.model = Model(JOB.bundle, JOB.tuning.threads)

    def decode_request(self, request: dict[str, str]) -> Pixels:
        return self.model.decode(base64.b64decode(request["image"]))

    def batch(self, inputs: list[Pixels]) -> list[Pixels]:
        return inputs

    def predict(self, x: Pixels | list[Pixels]) -> Answer | list[Answer]:
        return self.model.answer(x) if isinstance(x, list) else self.model.answer([x])[0]

    def encode_response(self, output: Answer) -> Any:
        return output.model_dump()


if __name__ == "__main__":
    batch = JOB.tuning.batch
    classifier = Classifier(max_batch_size=batch, batch_timeout=0.001 if batch > 1 else 0)
    server = LitServer(
        classifier, accelerator="cpu", workers_per_device=JOB.tuning.workers, fast_queue=True
    )
    server.run("127.0.0.1", JOB.port, log_level="warning", generate_client_file=False)
