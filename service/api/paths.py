"""What the middleware must know of a path, since it acts before the router does."""

import re

PROBES = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")

_PAGE_FILES = "/page/assets/{name}"
_INFER = "/v2/models/{model}/infer"
_TAKING_IMAGES = {"/predict", "/predict/batch", "/page/inspect", _INFER}
_FIXED = {"/", "/model", "/metrics", "/page/overview", "/v2", *PROBES, *_TAKING_IMAGES}
_PAGE_FILE = re.compile(r"/page/assets/[^/]+")
_OF_A_MODEL = re.compile(r"/v2/models/[^/]+(?:/versions/[^/]+)?(/infer|/ready|)")


def route_of(path: str) -> str:
    """One of a few names, never the raw path: each makes a series, and a path may hold anything."""
    if path in _FIXED:
        return path
    if match := _OF_A_MODEL.fullmatch(path):
        return "/v2/models/{model}" + match[1]
    return _PAGE_FILES if _PAGE_FILE.fullmatch(path) else "other"


def takes_images(path: str) -> bool:
    return route_of(path) in _TAKING_IMAGES


def needs_no_key(path: str) -> bool:
    """The page's files tell nothing of the model, and the page asks for the key itself."""
    return route_of(path) in (*PROBES, "/", _PAGE_FILES)


def is_open_inference(path: str) -> bool:
    return path == "/v2" or path.startswith("/v2/")
