"""The page at `/review`, and its routes: the queues, the promises, and the labels given so far."""

import math
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Self

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel

from demur.data.captures import Purpose, second_of
from demur.data.labels import Capture, LabelStore
from demur.data.verdicts import State, Verdict, checked_label
from demur.errors import DataError, InputError
from demur.images.decoding import PICTURE_SIDE, DecodeRule, frame_size, picture_of
from demur.images.files import read_file
from demur.inference.answers import Answer
from demur.inference.explanation import Explanation, data_url
from demur.inference.regions import Region, draw_regions
from demur.service.api.feedback import StoreAccess, feedback_routes, find, keyed_router
from demur.service.api.middleware import Traits
from demur.service.api.playground import ASSETS, PAGE_HEADERS
from demur.service.review.status import PromisesView, Warnings
from demur.service.review.upkeep import Review
from demur.service.runtime.decoder import ThreadPool
from demur.service.runtime.pipeline import Pipeline
from demur.service.settings import Settings

GALLERY_PAGE = 24
THUMBNAIL_SIDE = 240

Reviewer = Annotated[str, Query(pattern=r"^[\w-]{1,64}$")]


class ReviewItem(BaseModel):
    capture_id: str
    queue: Purpose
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
            answer=None if capture.queue == "audit" else Answer.model_validate(capture.answer),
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


class ReviewHandler:
    def __init__(self, access: StoreAccess, pipeline: Pipeline) -> None:
        self._access = access
        self._pipeline = pipeline
        self._pictures = ThreadPool("review-pictures", 1)  # Each may hold a whole photograph.

    async def view(self, queue: Purpose, reviewer: str, capture_id: str | None) -> QueueView:
        predictor = self._pipeline.predictor

        def read(store: LabelStore) -> tuple[list[Capture], QueueView]:
            if capture_id:
                found = [find(store, capture_id)]
                store.hold([capture_id], reviewer)
            else:
                found = store.lease(queue, reviewer, predictor.names_in_store)
            good, classes = predictor.manifest.good, self._classes(store)
            return found, QueueView(**vars(classes), good=good, counts=store.counts())

        found, view = await self._access.run(read)
        for capture in found:
            view.item = ReviewItem.of(capture, await self._picture(capture))
        return view

    async def explain(self, capture_id: str) -> Why:
        """By the model in use, which may be newer than the one that deferred the image."""
        capture = await self._access.run(partial(find, capture_id=capture_id))
        if capture.queue == "audit":
            raise HTTPException(403, "Audit images are labelled blind.")
        predictor, pipeline = self._pipeline.predictor, self._pipeline
        file = await self._access.run(lambda _: _read(capture))
        pixels = await pipeline.decoder.decode(file, predictor.manifest.decode)
        answer = Answer.of(await pipeline.predict(predictor, pixels), predictor, 1, False)
        why = await pipeline.explain(predictor, pixels, answer, file)
        if not answer.defer:
            why.summary = f"The model in use would not defer it any more. {why.summary}"
        drawn = await self._picture(capture, regions=why.regions) if why.regions else None
        return Why(explanation=why, image=drawn)

    async def gallery(self, query: GalleryQuery) -> GalleryPage:
        verdict = Verdict(query.state, query.label) if query.state else None
        page = slice(query.offset, query.offset + GALLERY_PAGE + 1)

        def read(store: LabelStore) -> GalleryPage:
            found = store.judged(verdict, query.disputed, (query.since, query.until), page)
            items, more = [*map(ReviewItem.of, found[:GALLERY_PAGE])], len(found) > GALLERY_PAGE
            return GalleryPage(**vars(self._classes(store)), items=items, more=more)

        return await self._access.run(read)

    async def thumbnail(self, capture_id: str) -> ReviewItem:
        capture = await self._access.run(partial(find, capture_id=capture_id))
        return ReviewItem.of(capture, await self._picture(capture, THUMBNAIL_SIDE))

    async def merge(self, merge: Merge) -> dict[str, int]:
        """Only a class that reviewers added, since nothing could part two of the model's again."""

        def relabel(store: LabelStore) -> int:
            if merge.label not in (present := self._classes(store)).added:
                raise DataError(f"{merge.label!r} is no class that reviewers have added.")
            if merge.into is None:
                return store.relabel(merge.label, Verdict("foreign"))
            others = [name for name in present.classes if name != merge.label]
            into = checked_label(merge.into, others, True, "")
            return store.relabel(merge.label, Verdict("labelled", into))

        return {"changed": await self._access.run(relabel)}

    def _classes(self, store: LabelStore) -> Classes:
        classes = store.classes(known := self._pipeline.predictor.manifest.labels)
        return Classes(classes=classes, added=classes[len(known) :])

    async def _picture(
        self, capture: Capture, side: int = PICTURE_SIDE, regions: list[Region] | None = None
    ) -> str | None:
        rule = self._pipeline.predictor.manifest.decode
        return await self._pictures.run(partial(_draw, capture, rule, side, regions or []))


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


def review_routes(review: Review, pipeline: Pipeline, settings: Settings) -> list[APIRouter]:
    access, public, router = StoreAccess(review.keeper), APIRouter(), keyed_router(settings)
    handler, charting = ReviewHandler(access, pipeline), ThreadPool("review-charts", 1)
    html, post = (
        (ASSETS / "review.html").read_bytes(),
        partial(router.post, include_in_schema=False),
    )

    # The page holds no data, and asks for the key itself.
    @public.get("/review", include_in_schema=False)
    @Traits(public=True)
    async def page() -> Response:
        return Response(html, headers=PAGE_HEADERS, media_type="text/html")

    @post("/review/next")
    @Traits(public=True)
    async def view(queue: Purpose, reviewer: Reviewer, capture_id: str | None = None) -> QueueView:
        return await handler.view(queue, reviewer, capture_id)

    @post("/review/explain")
    @Traits(public=True)
    async def explain(capture_id: str) -> Why:
        return await handler.explain(capture_id)

    @post("/review/warnings")
    @Traits(public=True, polled=True)
    async def warnings() -> Warnings:
        return Warnings.of(pipeline.predictor, review.live())

    @post("/review/promises")
    @Traits(public=True)
    async def promises() -> PromisesView:
        return await charting.run(lambda: PromisesView.of(*review.tested()))

    @post("/review/labels")
    @Traits(public=True)
    async def gallery(query: Annotated[GalleryQuery, Query()]) -> GalleryPage:
        return await handler.gallery(query)

    @post("/review/thumbnail")
    @Traits(public=True)
    async def thumbnail(capture_id: str) -> ReviewItem:
        return await handler.thumbnail(capture_id)

    @post("/review/merge")
    @Traits(public=True)
    async def merge(merge: Merge) -> dict[str, int]:
        return await handler.merge(merge)

    return [public, router, feedback_routes(access, pipeline, settings)]
