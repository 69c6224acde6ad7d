"""The page at `/review`, and its routes: the queues, the promises, and the labels given so far."""

import math
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Self

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import AwareDatetime, BaseModel

from demur.data.captures import Purpose, Queue, second_of
from demur.data.labels import Capture, LabelStore
from demur.data.verdicts import State, Verdict, checked_label
from demur.decisions import search
from demur.decisions.report import STYLE_SOURCE, render_report
from demur.errors import DataError, InputError, RecordError
from demur.images.decoding import PICTURE_SIDE, DecodeRule, frame_size, picture_of
from demur.images.files import read_file
from demur.inference.answers import Answer
from demur.inference.explanation import Explanation, data_url
from demur.inference.regions import Region, draw_regions
from demur.service.api.feedback import StoreAccess, feedback_routes, find, keyed_router
from demur.service.api.middleware import Traits
from demur.service.api.models import Models, Served, ServedModel
from demur.service.api.playground import ASSETS, PAGE_HEADERS
from demur.service.review.status import PromisesView, Warnings
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.service.runtime.scheduling import Job
from demur.service.settings import Settings

GALLERY_PAGE = 24
THUMBNAIL_SIDE = 240

# The shift report is shown in a frame, which inherits this page's policy.
_POLICY = PAGE_HEADERS["content-security-policy"].replace("style-src", f"style-src {STYLE_SOURCE}")
_HEADERS = PAGE_HEADERS | {"content-security-policy": f"{_POLICY}; frame-src blob:"}

Reviewer = Annotated[str, Query(pattern=r"^[\w-]{1,64}$")]


class ReviewItem(BaseModel):
    capture_id: str
    queue: Queue
    captured: datetime
    state: State
    label: str
    revision: float  # When the verdict was given, in Unix seconds.
    answer: Answer | None  # Never for an audit image.
    image: str | None = None  # A data URL, unless the file cannot be shown.

    @classmethod
    def of(cls, capture: Capture, image: str | None = None) -> Self:
        return cls(
            capture_id=capture.id,
            queue=capture.queue,
            captured=datetime.fromtimestamp(second_of(capture.id), UTC),
            **capture.verdict._asdict(),
            revision=capture.judged_at,
            answer=Answer.model_validate(capture.answer) if capture.queue == "deferred" else None,
            image=image,
        )


class Classes(BaseModel):
    classes: list[str]
    added: list[str]  # Those of them that the model does not have.


class QueueView(Classes):
    good: str | None  # In inspection.
    counts: dict[Purpose, dict[State, int]]
    item: ReviewItem | None = None


class Why(BaseModel):
    explanation: Explanation
    image: str | None  # In inspection, with the regions drawn on it.


class GalleryQuery(BaseModel):
    state: State | None = None
    label: str = ""
    disputed: bool = False
    since: float = 0
    until: float = math.inf
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0


class GalleryPage(Classes):
    items: list[ReviewItem]
    more: bool


class Merge(BaseModel):
    label: str
    into: str | None  # Or else its images are foreign.


class Service(BaseModel):
    models: list[str]  # None under `--model`.
    records: bool


class Shift(BaseModel):
    since: AwareDatetime
    until: AwareDatetime | None = None
    good: str = ""


class Report(BaseModel):
    html: str
    classes: list[str]  # Any of which may be named as the one that passes.


class ReviewHandler:
    def __init__(self, access: StoreAccess, pipeline: Pipeline) -> None:
        self._access = access
        self._pipeline = pipeline
        self._pictures = ThreadPool("review-pictures", 1)  # Each may hold a whole photograph.

    async def view(
        self, model: ServedModel, queue: Purpose, reviewer: str, capture_id: str | None
    ) -> QueueView:
        predictor = model.predictor

        def read(store: LabelStore) -> tuple[list[Capture], QueueView]:
            if capture_id:
                found = [find(store, capture_id)]
                store.hold([capture_id], reviewer)
            else:
                found = store.lease(queue, reviewer, predictor.names_in_store)
            good, classes = predictor.manifest.good, _classes(model, store)
            return found, QueueView(**vars(classes), good=good, counts=store.counts())

        found, view = await self._access.run(model, read)
        for capture in found:
            view.item = ReviewItem.of(capture, await self._picture(model, capture))
        return view

    async def explain(self, model: ServedModel, capture_id: str) -> Why:
        """By the model in use, which may be newer than the one that deferred the image."""
        capture = await self._access.run(model, partial(find, capture_id=capture_id))
        if capture.queue == "audit":
            raise HTTPException(403, "Audit images are labelled blind.")
        predictor, pipeline = model.predictor, self._pipeline
        file = await self._access.run(model, lambda _: _read(capture))
        pixels, prediction = await pipeline.predict(Job(predictor, model.key), file)
        answer = Answer.of(prediction, predictor, 1, False)
        why = await pipeline.explain(predictor, pixels, answer, file)
        if not answer.defer:
            why.summary = f"The model in use would not defer it any more. {why.summary}"
        drawn = await self._picture(model, capture, regions=why.regions) if why.regions else None
        return Why(explanation=why, image=drawn)

    async def gallery(self, model: ServedModel, query: GalleryQuery) -> GalleryPage:
        verdict = Verdict(query.state, query.label) if query.state else None
        times, good = (query.since, query.until), model.predictor.manifest.good
        page = slice(query.offset, query.offset + GALLERY_PAGE + 1)

        def read(store: LabelStore) -> GalleryPage:
            found = store.judged(verdict, query.disputed, times, page, good)
            items, more = [*map(ReviewItem.of, found[:GALLERY_PAGE])], len(found) > GALLERY_PAGE
            return GalleryPage(**vars(_classes(model, store)), items=items, more=more)

        return await self._access.run(model, read)

    async def thumbnail(self, model: ServedModel, capture_id: str) -> ReviewItem:
        capture = await self._access.run(model, partial(find, capture_id=capture_id))
        return ReviewItem.of(capture, await self._picture(model, capture, THUMBNAIL_SIDE))

    async def merge(self, model: ServedModel, merge: Merge) -> dict[str, int]:
        """Only a class that reviewers added, since nothing could part two of the model's again."""

        def relabel(store: LabelStore) -> int:
            if merge.label not in (present := _classes(model, store)).added:
                raise DataError(f"{merge.label!r} is no class that reviewers have added.")
            if merge.into is None:
                return store.relabel(merge.label, Verdict("foreign"))
            others = [name for name in present.classes if name != merge.label]
            into = checked_label(merge.into, others, True, "")
            return store.relabel(merge.label, Verdict("labelled", into))

        return {"changed": await self._access.run(model, relabel)}

    async def _picture(
        self,
        model: ServedModel,
        capture: Capture,
        side: int = PICTURE_SIDE,
        regions: list[Region] | None = None,
    ) -> str | None:
        rule = model.predictor.manifest.decode
        return await self._pictures.run(partial(_draw, capture, rule, side, regions or []))


def _classes(model: ServedModel, store: LabelStore) -> Classes:
    classes = store.classes(known := model.predictor.manifest.labels)
    return Classes(classes=classes, added=classes[len(known) :])


def _draw(capture: Capture, rule: DecodeRule, side: int, regions: list[Region]) -> str | None:
    try:
        picture = picture_of(file := read_file(capture.path), rule, side)
        return data_url(draw_regions(picture, regions, frame_size(file)))
    except InputError:
        return None


def _read(capture: Capture) -> bytes:
    try:
        return read_file(capture.path)
    except InputError:
        raise HTTPException(404, "The image is no longer in the capture folder.") from None


def review_routes(models: Models, pipeline: Pipeline, settings: Settings) -> list[APIRouter]:
    access, public, router = StoreAccess(), APIRouter(), keyed_router(settings)
    handler, charting = ReviewHandler(access, pipeline), ThreadPool("review-charts", 1)
    html, post = (
        (ASSETS / "review.html").read_bytes(),
        partial(router.post, include_in_schema=False),
    )

    @public.get("/review", include_in_schema=False)
    @Traits(public=True)
    async def page() -> Response:
        """The page on which people label captured images. It asks for the review key itself."""
        return Response(html, headers=_HEADERS, media_type="text/html")

    @post("/review/next")
    @Traits(public=True)
    async def view(
        model: Served, queue: Purpose, reviewer: Reviewer, capture_id: str | None = None
    ) -> QueueView:
        return await handler.view(model, queue, reviewer, capture_id)

    @post("/review/explain")
    @Traits(public=True)
    async def explain(model: Served, capture_id: str) -> Why:
        return await handler.explain(model, capture_id)

    @post("/review/warnings")
    @Traits(public=True, polled=True)
    async def warnings(model: Served) -> Warnings:
        return Warnings.of(model.predictor, model.live())

    @post("/review/promises")
    @Traits(public=True)
    async def promises(model: Served) -> PromisesView:
        review = model.review
        assert review
        return await charting.run(lambda: PromisesView.of(*review.tested()))

    @post("/review/service")
    @Traits(public=True)
    async def service() -> Service:
        return Service(models=list(filter(None, models.served)), records=bool(settings.record))

    @post("/review/report")
    @Traits(public=True)
    async def report(model: Served, shift: Annotated[Shift, Query()]) -> Report:
        record, captures, review = settings.record, settings.capture, model.review
        if not (record and captures and review):
            raise HTTPException(404, "Only a service with --record has a shift report.")

        def render() -> str:
            good, names = shift.good or None, review.names()
            query = search.Query(since=shift.since, until=shift.until, good=good, names=names)
            return render_report(search.RecordReader(record), query, captures / model.key)

        try:
            html, manifest = await charting.run(render), model.predictor.manifest
        except RecordError as error:
            raise HTTPException(503, str(error)) from None
        return Report(html=html, classes=[] if manifest.inspects else manifest.classes)

    @post("/review/labels")
    @Traits(public=True)
    async def gallery(model: Served, query: Annotated[GalleryQuery, Query()]) -> GalleryPage:
        return await handler.gallery(model, query)

    @post("/review/thumbnail")
    @Traits(public=True)
    async def thumbnail(model: Served, capture_id: str) -> ReviewItem:
        return await handler.thumbnail(model, capture_id)

    @post("/review/merge")
    @Traits(public=True)
    async def merge(model: Served, merge: Merge) -> dict[str, int]:
        return await handler.merge(model, merge)

    return [public, router, feedback_routes(access, settings)]
