"""Swagger UI at `/docs`. Its files come from a package, so it needs no network."""

from importlib.resources import files
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi.openapi.docs import get_swagger_ui_html, get_swagger_ui_oauth2_redirect_html
from fastapi.responses import FileResponse

from demur.service.api.middleware import Traits

_MEDIA_TYPES = {"swagger-ui-bundle.js": "text/javascript", "swagger-ui.css": "text/css"}


def docs_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    folder = files("fastapi_swagger.resources")

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def page() -> Response:
        """The interactive description of the API, which works under any prefix."""
        return get_swagger_ui_html(
            title="Demur API",
            openapi_url="openapi.json",
            swagger_js_url="docs/assets/swagger-ui-bundle.js",
            swagger_css_url="docs/assets/swagger-ui.css",
            swagger_favicon_url="page/assets/icon.svg",
        )

    @router.get("/docs/assets/{name}")
    @Traits(public=True)
    async def asset(name: str) -> Response:
        if name not in _MEDIA_TYPES:
            raise HTTPException(404)
        return FileResponse(str(folder / name), media_type=_MEDIA_TYPES[name])

    @router.get("/docs/oauth2-redirect")
    async def oauth2_redirect() -> Response:
        return get_swagger_ui_oauth2_redirect_html()

    return router


def document_named_routes(openapi: dict[str, Any]) -> None:
    """`SelectModel` takes a model's name off before routing, so OpenAPI has to be told."""
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    for path in ("/predict", "/predict/batch", "/feedback", "/model"):
        if operations := openapi["paths"].pop(path, None):
            named = "/models/{name}" + path.removesuffix("/model")
            openapi["paths"][named] = {"parameters": [name], **operations}
