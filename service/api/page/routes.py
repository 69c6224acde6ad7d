"""The page's files, and the two routes that only it uses."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from service.api.page.distortions import Distortion
from service.api.page.inspecting import Inspecting
from service.api.page.schemas import Inspection, Overview
from service.runtime.limits import Limits
from service.runtime.pipeline import Pipeline

Degrees = Annotated[float, Query(ge=-180, le=180)]
Deviation = Annotated[float, Query(ge=0, le=1)]

_ASSETS = Path(__file__).with_name("assets")
# Not from `mimetypes`, which on some systems calls a script plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_routes(pipeline: Pipeline, limits: Limits) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    inspecting = Inspecting(pipeline, limits)
    files = {
        path.name: (path.read_bytes(), media_type)
        for suffix, media_type in _MEDIA_TYPES.items()
        for path in _ASSETS.glob(f"*{suffix}")
    }

    @router.get("/")
    async def page() -> Response:
        return await asset("index.html")

    @router.get("/page/assets/{name}")
    async def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @router.get("/page/overview")
    async def overview() -> Overview:
        return Overview.of(pipeline.predictor)

    @router.post("/page/inspect")
    async def inspect(
        request: Request, rotation: Degrees = 0, noise: Deviation = 0, cropped: bool = False
    ) -> Inspection:
        return await inspecting.one(request, Distortion(rotation, noise), cropped)

    return router
