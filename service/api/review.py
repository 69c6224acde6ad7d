"""`POST /feedback`, and the page at `/review` with its routes. All of them need the review key."""

import asyncio
import codecs
import hmac
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator

from demur.data.captures import Purpose
from demur.data.labels import Capture, LabelStore, State, Verdict, checked_label
from demur.errors import DataError, DemurError, InputError
from demur.images.decoding import frame_size, picture_of
from demur.images.files import read_file
from demur.inference.answers import Answer
from demur.inference.explanation import Explanation, data_url
from demur.inference.regions import Region, draw_regions
from demur.service.api.errors import documented
from demur.service.api.middleware import Traits
from demur.service.api.playground import ASSETS, PAGE_HEADERS
from demur.service.api.routes import PredictHandler
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.service.settings import Settings

MAX_BODY_BYTES = 8192

Reviewer = Annotated[str, Query(pattern=r"^[\w-]{1,64}$")]

_bearer = HTTPBearer(scheme_name="review_key", auto_error=False)


class Feedback(BaseModel):
    """Exactly one of `label`, `foreign`, `skip` and `undo`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    capture_id: str
    label: str | None = Field(None, description="The name of the image's true class.")
    new_class: StrictBool = Field(
        False, description="`label` may be a class that is not known yet."
    )
    foreign: StrictBool = Field(False, description="The image is of no class.")
    skip: StrictBool = Field(False, description="Nobody can tell.")
    undo: StrictBool = Field(False, description="The image waits for a verdict again.")

    @model_validator(mode="after")
    def _one_verdict(self) -> Self:
        if (self.label is not None) + self.foreign + self.skip + self.undo != 1:
            raise ValueError('send one of "label", "foreign": true, "skip": true and "undo": true')
        return self

    def verdict(self, classes: Callable[[], list[str]]) -> Verdict:
        if self.label is None:
            return Verdict("foreign" if self.foreign else "skipped" if self.skip else "waiting")
        how = 'send "new_class": true'
        return Verdict("labelled", checked_label(self.label, classes(), self.new_class, how))


class PastVerdict(BaseModel):
    time: datetime
    state: State
    label: str | None


class Receipt(BaseModel):
    capture_id: str
    state: State
    label: str | None
    history: list[PastVerdict] = Field(description="Every verdict so far, this one last.")


class ReviewItem(BaseModel):
    capture_id: str
    image: str | None  # A data URL, unless the file cannot be shown.
    answer: Answer | None  # Never for an audit image.


class QueueView(BaseModel):
    classes: list[str]
    good: str | None  # In inspection.
    counts: dict[Purpose, dict[State, int]]
    item: ReviewItem | None


class ReviewHandler:
    """Its own threads wait for the store, so that a slow one holds up nothing else."""

    def __init__(
        self, store: LabelStore, pipeline: Pipeline, predicting: PredictHandler, settings: Settings
    ) -> None:
        self._store = store
        self._pipeline = pipeline
        self._predicting = predicting
        self._settings = settings
        self._threads = ThreadPool("review", 4)
        self._pictures = ThreadPool("review-pictures", 1)  # Each may hold a whole photograph.

    async def feedback(self, request: Request) -> Receipt:
        body = b""
        try:
            async with asyncio.timeout(self._settings.upload_timeout):
                async for chunk in request.stream():
                    if len(body := body + chunk) > MAX_BODY_BYTES:
                        raise InputError("body_too_large", f"The limit is {MAX_BODY_BYTES} bytes.")
            feedback = Feedback.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
            return await self._threads.run(lambda: self._judge(feedback))
        except TimeoutError:
            raise InputError("upload_timeout", "The request body did not arrive.") from None
        except ValidationError as error:
            [first, *_] = error.errors()
            raise _invalid(first["loc"] or ("body",), first["msg"]) from None
        except DataError as error:
            raise _invalid(("label",), str(error)) from None

    async def view(self, queue: Purpose, reviewer: str, capture_id: str | None) -> QueueView:
        def read() -> tuple[list[Capture], QueueView]:
            found = [self._find(capture_id)] if capture_id else self._store.lease(queue, reviewer)
            if capture_id:
                self._store.reserve(capture_id, reviewer)
            good, counts = self._pipeline.predictor.manifest.good, self._store.counts()
            return found, QueueView(classes=self._classes(), good=good, counts=counts, item=None)

        found, view = await self._threads.run(read)
        for capture in found:
            regions = None
            if self._pipeline.predictor.manifest.inspects and capture.queue == "deferred":
                with suppress(DemurError, HTTPException):  # It can be labelled without them.
                    regions = (await self.explain(capture.id)).regions
            view.item = await self._pictures.run(partial(self._item, capture, regions or []))
        return view

    async def explain(self, capture_id: str) -> Explanation:
        """By the model in use, which may be newer than the one that deferred the image."""
        capture = await self._threads.run(lambda: self._find(capture_id))
        if capture.queue == "audit":
            raise HTTPException(403, "Audit images are labelled blind.")
        predictor = self._pipeline.predictor
        file = await self._threads.run(lambda: _read(capture))
        pixels = await self._pipeline.decoder.decode(file, predictor.manifest.decode)
        answer = Answer.of(await self._pipeline.predict(predictor, pixels), predictor, 1, False)
        return await self._predicting.explain(predictor, file, pixels, answer)

    def _judge(self, feedback: Feedback) -> Receipt:
        capture = self._find(feedback.capture_id)
        verdict = feedback.verdict(self._classes)
        self._store.judge(capture.id, verdict)
        history = [
            PastVerdict(time=datetime.fromtimestamp(time, UTC), state=state, label=label or None)
            for time, (state, label) in self._store.history(capture.id)
        ]
        return Receipt(
            capture_id=capture.id, state=verdict.state, label=verdict.label or None, history=history
        )

    def _find(self, capture_id: str) -> Capture:
        if capture := self._store.get(capture_id):
            return capture
        raise HTTPException(404, "No image was captured under this `capture_id`.")

    def _classes(self) -> list[str]:
        return self._store.classes(self._pipeline.predictor.manifest.labels)

    def _item(self, capture: Capture, regions: list[Region]) -> ReviewItem:
        try:
            picture = picture_of(file := _read(capture), self._pipeline.predictor.manifest.decode)
            image = data_url(draw_regions(picture, regions, frame_size(file)))
        except (InputError, HTTPException):
            image = None
        answer = None if capture.queue == "audit" else Answer.model_validate(capture.answer)
        return ReviewItem(capture_id=capture.id, image=image, answer=answer)


def _read(capture: Capture) -> bytes:
    try:
        return read_file(capture.path)
    except InputError:
        raise HTTPException(404, "The image is no longer in the capture folder.") from None


def _invalid(place: tuple[Any, ...], message: str) -> RequestValidationError:
    message = message.removeprefix("Value error, ").removesuffix(".")
    return RequestValidationError([{"loc": place, "msg": message}])


def review_routes(
    store: LabelStore, pipeline: Pipeline, predicting: PredictHandler, settings: Settings
) -> APIRouter:
    """They are `public` only to the prediction key's check."""
    assert settings.review_key
    key = settings.review_key.get_secret_value().encode()
    router, handler = (
        APIRouter(tags=["review"]),
        ReviewHandler(store, pipeline, predicting, settings),
    )
    html = (ASSETS / "review.html").read_bytes()

    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
    ) -> None:
        if not (given and hmac.compare_digest(given.credentials.encode("latin-1"), key)):
            detail = "Send the review key in the header `Authorization: Bearer <key>`."
            raise HTTPException(401, detail, {"www-authenticate": "Bearer"})

    keyed = [Depends(check)]
    body = {"content": {"application/json": {"schema": Feedback.model_json_schema()}}}

    @router.post(
        "/feedback",
        dependencies=keyed,
        responses=documented(401, 404, 413, 422, 503),
        openapi_extra={"requestBody": {"required": True, **body}},
    )
    @Traits(public=True)
    async def feedback(request: Request) -> Receipt:
        """Say what a captured image really shows. A later verdict replaces an earlier one."""
        return await handler.feedback(request)

    # The page holds no data, and asks for the key itself.
    @router.get("/review", include_in_schema=False)
    @Traits(public=True)
    async def page() -> Response:
        return Response(html, headers=PAGE_HEADERS, media_type="text/html")

    @router.post("/review/next", dependencies=keyed, include_in_schema=False)
    @Traits(public=True)
    async def view(queue: Purpose, reviewer: Reviewer, capture_id: str | None = None) -> QueueView:
        return await handler.view(queue, reviewer, capture_id)

    @router.post("/review/explain", dependencies=keyed, include_in_schema=False)
    @Traits(public=True)
    async def explain(capture_id: str) -> Explanation:
        return await handler.explain(capture_id)

    return router
