"""An endpoint as FastAPI's tutorial would have it."""

import uvicorn
from fastapi import FastAPI, UploadFile

from benchmarks.speed.rivals.shared import Model, given_job
from demur.inference.answers import Answer

JOB = given_job()


def create_app() -> FastAPI:
    app, model = FastAPI(), Model(JOB.bundle, JOB.tuning.threads)

    @app.post("/predict")
    def predict(image: UploadFile) -> Answer:
        return model.answer([model.decode(image.file.read())])[0]

    return app


if __name__ == "__main__":
    uvicorn.run(
        f"{__spec__.name}:create_app",
        factory=True,
        host="127.0.0.1",
        port=JOB.port,
        workers=JOB.tuning.workers,
        access_log=False,
    )
