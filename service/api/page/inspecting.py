"""Answers the page's images, which wait their turn like any other but are not traffic.

People come to the page to make the model doubt. Counted, a minute of that would read as drift,
and would fill the audit sample with images that no camera took.
"""

from functools import partial

from fastapi import Request

from service.api.intake import Intake
from service.api.page.distortions import Distortion
from service.api.page.schemas import Inspection
from service.api.uploads import Uploads
from service.core.images import to_png
from service.runtime.limits import Limits
from service.runtime.pipeline import Pipeline
from service.runtime.threads import Threads


class Inspecting:
    def __init__(self, pipeline: Pipeline, limits: Limits) -> None:
        self._pipeline = pipeline
        self._intake = Intake(pipeline, limits)
        self._uploads = Uploads(limits)
        self._thread = Threads("page", 1)

    async def one(self, request: Request, distortion: Distortion, cropped: bool) -> Inspection:
        """A `cropped` image is an earlier `seen`, which spares a slider the upload of a photo."""
        async with self._intake.admit(request) as arrival:
            image = await self._uploads.image(arrival.take_body(), request.headers)
            predictor = self._pipeline.predictor
            rule = predictor.manifest.decode
            if cropped:
                rule = rule.model_copy(update={"crop": None})
            pixels = await self._pipeline.decoder.decode(image, rule)
            pixels = await self._thread.run(partial(distortion.apply, pixels, rule.background))
            prediction = await self._pipeline.predict(predictor, pixels)
            png = await self._thread.run(partial(to_png, pixels))
            return Inspection.of(prediction, predictor, png)
