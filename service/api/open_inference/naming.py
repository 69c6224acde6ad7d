"""The name and the version by which a URL addresses the model."""

from fastapi import HTTPException, Request

from service.core.predictor import Predictor

ALIAS = "demur"  # Whichever bundle is served, so that a reload breaks no client.
ANY_VERSION = "1"  # Likewise. It is what clients written for Triton most often send.


def version_of(predictor: Predictor) -> str:
    return predictor.id.rpartition("@")[2]


def check_address(request: Request, predictor: Predictor) -> None:
    name, version, asked = predictor.manifest.name, version_of(predictor), request.path_params
    is_its_version = asked.get("version", version) in (version, ANY_VERSION)
    if asked["model"] not in (name, ALIAS) or not is_its_version:
        raise HTTPException(
            404, f"The only model here is {name!r}, or {ALIAS!r}, and its version is {version!r}."
        )
