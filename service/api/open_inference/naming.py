"""The name and the version by which a URL addresses the model."""

from fastapi import HTTPException, Request

from service.core.predictor import Predictor

ALIAS = "demur"  # Whichever bundle is served, so that a reload breaks no client.


def version_of(predictor: Predictor) -> str:
    return predictor.id.rpartition("@")[2]


def check_address(request: Request, predictor: Predictor) -> None:
    name, version, asked = predictor.manifest.name, version_of(predictor), request.path_params
    if asked["model"] not in (name, ALIAS) or asked.get("version", version) != version:
        raise HTTPException(
            404, f"The only model here is {name!r}, or {ALIAS!r}, and its version is {version!r}."
        )
