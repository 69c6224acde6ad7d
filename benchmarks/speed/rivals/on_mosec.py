"""Mosec, whose HTTP and batching are in Rust. One stage, since a second costs another hop."""

import sys

from mosec import Server, Worker

from benchmarks.speed.rivals.shared import Model, given_job
from demur.inference.answers import Answer
from demur.tensors import Pixels

JOB = given_job()


class Classifier(Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model = Model(JOB.bundle, JOB.tuning.threads)

    def deserialize(self, data: bytes) -> Pixels:
        return self.model.decode(data)

    def forward(self, data: Pixels | list[Pixels]) -> Answer | list[Answer]:
        return self.model.answer(data) if isinstance(data, list) else self.model.answer([data])[0]

    def serialize(self, data: Answer) -> bytes:
        return data.model_dump_json().encode()


if __name__ == "__main__":
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(JOB.port), "--timeout", "30000"]
    server, tuning = Server(), JOB.tuning
    server.append_worker(Classifier, tuning.workers, tuning.batch, 1, route="/predict")
    server.run()
