"""`POST /feedback`, and what it shares with the review page: the key, and the way to the store."""

import asyncio
import codecs
import hmac
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator

from demur.data.captures import CAPTURE_ID, UNCAPTURED, uncaptured_id
from demur.data.labels import Capture, LabelStore
from demur.data.verdicts import State, Verdict, checked_label
from demur.decisions.search import RecordReader
from demur.errors import DataError, InputError, RecordError, UnavailableError
from demur.service.api.compression import inflate, is_deflated
from demur.service.api.errors import documented
from demur.service.api.middleware import Traits
from demur.service.api.models import Served, ServedModel
from demur.service.api.recording import Part
from demur.service.runtime.decoder import ThreadPool
from demur.service.settings import Settings

Result = TypeVar("Result")

MAX_BODY_BYTES = 8192

logger = logging.getLogger(__name__)

_bearer = HTTPBearer(scheme_name="review_key", auto_error=False)


class Feedback(BaseModel):
    """One of `capture_id` and `part`, and one of `label`, `foreign`, `skip` and `undo`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    capture_id: str | None = Field(
        None,
        description="The `capture_id` from the image's answer. Leave it out if you send `part`.",
    )
    part: Part | None = Field(None, description="With `--record`: the last image of this part.")
    label: str | None = Field(None, description="The name of the image's true class.")
    new_class: StrictBool = Field(
        False, description="`label` may be a class that is not known yet."
    )
    foreign: StrictBool = Field(False, description="The image is of no class.")
    skip: StrictBool = Field(False, description="Nobody can tell.")
    undo: StrictBool = Field(False, description="The image waits for a verdict again.")
    replaces: float | None = Field(
        None,
        description="The `revision` that you last saw, or 0 for an image that never had a verdict. "
        "If somebody has changed it since, the reply is 409.",
    )

    @model_validator(mode="after")
    def _one_verdict(self) -> Self:
        if (self.label is not None) + self.foreign + self.skip + self.undo != 1:
            raise ValueError('send one of "label", "foreign": true, "skip": true and "undo": true')
        if (self.capture_id is None) == (self.part is None):
            raise ValueError('send one of "capture_id" and "part"')
        return self

    def verdict(self, classes: Callable[[], list[str]]) -> Verdict:
        if self.label is None:
            return Verdict("foreign" if self.foreign else "skipped" if self.skip else "waiting")
        how = 'send "new_class": true'
        return Verdict("labelled", checked_label(self.label, classes(), self.new_class, how))


class PastVerdict(BaseModel):
    time: datetime = Field(description="When the verdict was given, in UTC.")
    state: State = Field(
        description="What the verdict was. `waiting` means that the one before was undone."
    )
    label: str | None = Field(
        description="The class that was given. Null unless `state` is `labelled`."
    )


class Receipt(BaseModel):
    capture_id: str = Field(
        description="The id under which the verdict is kept. A `part` whose image was not "
        "captured gets one too."
    )
    captured: bool = Field(description="If not, the label is kept, but tests and teaches nothing.")
    state: State = Field(
        description="The verdict that the image has now. It is `waiting` after `undo`."
    )
    label: str | None = Field(
        description="The class that the image has now. Null unless `state` is `labelled`."
    )
    history: list[PastVerdict] = Field(description="Every verdict so far, this one last.")
    revision: float = Field(description="It changes with the verdict.")
    changed: bool = Field(description="False if the image had this verdict already.")


class StoreAccess:
    """Its own threads wait for the store, so that a slow one holds up nothing else."""

    def __init__(self) -> None:
        self._threads = ThreadPool("review", 4)

    async def run(self, model: ServedModel, job: Callable[[LabelStore], Result]) -> Result:
        def with_store() -> Result:
            assert model.review
            with model.review.keeper.store() as store:
                return job(store)

        try:
            return await self._threads.run(with_store)
        except DataError as error:
            raise _invalid(("label",), str(error)) from None


def find(store: LabelStore, capture_id: str) -> Capture:
    if CAPTURE_ID.fullmatch(capture_id) and (capture := store.get(capture_id)):
        return capture
    raise HTTPException(404, "No image was captured under this `capture_id`.")


def keyed_router(settings: Settings) -> APIRouter:
    """Its routes need the review key. They are `public` only to the prediction key's check."""
    assert settings.review_key
    key = settings.review_key.get_secret_value().encode()

    async def check(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
    ) -> None:
        if not (given and hmac.compare_digest(given.credentials.encode("latin-1"), key)):
            detail = "Send the review key in the header `Authorization: Bearer <key>`."
            raise HTTPException(401, detail, {"www-authenticate": "Bearer"})

    return APIRouter(tags=["review"], dependencies=[Depends(check)])


def feedback_routes(access: StoreAccess, settings: Settings) -> APIRouter:
    router = keyed_router(settings)
    body = {"content": {"application/json": {"schema": Feedback.model_json_schema()}}}

    @router.post(
        "/feedback",
        responses=documented(400, 401, 404, 409, 413, 415, 422, 503),
        openapi_extra={"requestBody": {"required": True, **body}},
    )
    @Traits(public=True)
    async def feedback(request: Request, model: Served) -> Receipt:
        """Say what a captured image really shows. A later verdict replaces an earlier one."""
        given = await _read_feedback(request, settings.upload_timeout)
        return await access.run(model, partial(_judge, given, model, settings.record))

    return router


async def _read_feedback(request: Request, seconds: float) -> Feedback:
    body, deflated = b"", is_deflated(request.headers)
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                if len(body := body + chunk) > MAX_BODY_BYTES:
                    raise InputError("body_too_large", f"The limit is {MAX_BODY_BYTES} bytes.")
        body = inflate(body, MAX_BODY_BYTES) if deflated else body
        return Feedback.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except TimeoutError:
        raise InputError("upload_timeout", "The request body did not arrive.") from None
    except ValidationError as error:
        [first, *_] = error.errors()
        raise _invalid(first["loc"] or ("body",), first["msg"]) from None


def _find_part(store: LabelStore, part: str, model: ServedModel, record: Path | None) -> Capture:
    if record is None:
        raise _invalid(("part",), "only a service with --record knows its parts")
    assert model.review
    try:
        entry = (reader := RecordReader(record)).latest(part, model.review.names())
    except RecordError as error:
        logger.error("%s", error)
        raise UnavailableError("fault", "The record of decisions cannot be read.") from None
    for sentence in reader.unreadable.values():
        logger.error("%s", sentence)
    if entry is None:
        raise HTTPException(404, "The record has no answer for this `part`.")
    time, _, decision = entry
    if decision.capture_id and (capture := store.get(decision.capture_id)):
        return capture
    answer = {name: getattr(decision, name) for name in ("part", "sha256", "label", "defer")}
    answered_by = decision.model.id if decision.model else ""
    return store.add_uncaptured(uncaptured_id(time, part, decision.sha256), answered_by, answer)


def _judge(
    feedback: Feedback, model: ServedModel, record: Path | None, store: LabelStore
) -> Receipt:
    known = model.predictor.manifest.labels
    if feedback.part is None:
        capture = find(store, str(feedback.capture_id))
    else:
        capture = _find_part(store, feedback.part, model, record)
    verdict = feedback.verdict(lambda: known if feedback.label in known else store.classes(known))
    revision, changed = store.judge(capture.id, verdict, replaces=feedback.replaces)
    history = [
        PastVerdict(time=datetime.fromtimestamp(time, UTC), state=state, label=label or None)
        for time, (state, label) in store.history(capture.id)
        if time <= revision
    ]
    return Receipt(
        capture_id=capture.id,
        captured=capture.queue != UNCAPTURED,
        state=verdict.state,
        label=verdict.label or None,
        history=history,
        revision=revision,
        changed=changed,
    )


def _invalid(place: tuple[Any, ...], message: str) -> RequestValidationError:
    message = message.removeprefix("Value error, ").removesuffix(".")
    return RequestValidationError([{"loc": place, "msg": message}])
