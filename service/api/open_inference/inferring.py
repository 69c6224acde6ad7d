"""Takes an inference request from its first byte to its tensors."""

from collections.abc import Sequence
from functools import partial

from fastapi import Request, Response

from service.api.answering import Answering
from service.api.intake import Arrival, Intake
from service.api.open_inference.bodies import JSON_LENGTH, inflate, read_request, write_response
from service.api.open_inference.inputs import Images, of_image, read_images
from service.api.open_inference.naming import check_address, version_of
from service.api.open_inference.outputs import OutputTensors
from service.api.open_inference.schemas import InferenceRequest
from service.core.decisions import Prediction
from service.core.predictor import Predictor
from service.runtime.admission import Ticket
from service.runtime.limits import Limits
from service.runtime.pipeline import Pipeline
from service.runtime.threads import Threads


class Inferring:
    def __init__(self, pipeline: Pipeline, answering: Answering, limits: Limits) -> None:
        self._pipeline = pipeline
        self._answering = answering
        self._limits = limits
        self._intake = Intake(pipeline, limits)
        self._thread = Threads("tensors", 1)  # Parsing holds a body several times over.

    async def infer(self, request: Request) -> Response:
        """Every image is answered and counted, or none is."""
        async with self._intake.admit(request) as arrival:
            predictor = self._pipeline.predictor
            check_address(request, predictor)
            call, images = await self._read(request, arrival, predictor)
            outputs = OutputTensors(predictor.manifest)
            outputs.check(call.outputs)
            predictions = await self._predict_all(predictor, images, arrival.ticket)
            response = await self._thread.run(
                partial(_respond, call, predictor, outputs, predictions)
            )
            for image, prediction in zip(images, predictions, strict=True):
                self._answering.record(predictor, image, prediction, call.parameters.source)
            return response

    async def _read(
        self, request: Request, arrival: Arrival, predictor: Predictor
    ) -> tuple[InferenceRequest, Images]:
        limits, body = self._limits, arrival.take_body()
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding != "identity":
            sent = len(body)
            body = await self._thread.run(partial(inflate, body, encoding, limits.max_body_bytes))
            arrival.ticket.hold(max(0, len(body) - sent))

        def parse() -> tuple[InferenceRequest, Images]:
            json_length = request.headers.get(JSON_LENGTH)
            call, binary = read_request(body, json_length, limits.max_json_depth)
            images = read_images(call.inputs, binary, predictor.manifest.decode, limits.max_images)
            call.inputs.clear()  # The ticket covers one copy.
            return call, images

        return await self._thread.run(parse)

    async def _predict_all(
        self, predictor: Predictor, images: Images, ticket: Ticket
    ) -> list[Prediction]:
        if len(images) == 1:  # Like `/predict`, it need not outlast the batches of others.
            return [await self._pipeline.predict(predictor, images[0])]
        share = self._pipeline.decoder.share()
        predictions: dict[int, Prediction] = {}
        errors: dict[int, Exception] = {}

        async def attempt(position: int) -> None:
            if errors:
                return
            try:
                predictions[position] = await self._pipeline.predict(
                    predictor, images[position], share
                )
            except Exception as error:
                errors[position] = of_image(position, error)

        try:
            await self._intake.in_turns(ticket, len(images), attempt)
            if errors:
                raise errors[min(errors)]
        finally:
            errors.clear()  # Their tracebacks would keep the images alive in a reference cycle.
        return [predictions[position] for position in range(len(images))]


def _respond(
    call: InferenceRequest,
    predictor: Predictor,
    outputs: OutputTensors,
    predictions: Sequence[Prediction],
) -> Response:
    entries, binary = outputs.write(call, predictions)
    document = {
        "model_name": predictor.manifest.name,
        "model_version": version_of(predictor),
        **({} if call.id is None else {"id": call.id}),
        "outputs": entries,
    }
    return write_response(document, binary)
