"""The bundles that the settings name: which are new, changed, gone or broken, and good copies.

A model's key is its folder's name under `--models`. The one model of `--model` has the key "".
"""

import io
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Literal, NamedTuple, get_args
from weakref import WeakValueDictionary, finalize

from pydantic import BaseModel, Field

from demur.bundle.folder import MANIFEST, Bundle, read_bundle
from demur.data.captures import Purpose
from demur.data.served import served_bundles
from demur.errors import BundleError, DemurError
from demur.images.files import printable
from demur.service.settings import Settings

MAX_RELOADS = 5  # That are remembered for each model.
MAX_NAMES = 200  # For which they are.

logger = logging.getLogger(__name__)


class Reload(BaseModel, frozen=True):
    time: datetime = Field(
        description="When the service loaded, dropped or failed to load the bundle, in UTC."
    )
    outcome: Literal["added", "replaced", "dropped", "failed"] = Field(
        description="The model began to be served (`added`), had its bundle `replaced`, or was "
        "`dropped` because its folder had gone. After `failed`, nothing has changed."
    )
    cause: str | None = Field(None, description="Why it failed. Any earlier bundle serves on.")


Reloads = dict[str, list[Reload]]  # By key, the latest last.
Failures = dict[str, DemurError]  # By key.


def bare(error: DemurError) -> DemurError:
    """Without its traceback, whose frames would keep a bundle in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def model_folders(settings: Settings, served: Collection[str] = ()) -> dict[str, Path]:
    """By key. A folder that is `served` counts even while it has no manifest, as during a copy."""
    if settings.models is None:
        return {"": settings.model}
    try:
        inside = sorted(settings.models.expanduser().iterdir())
    except OSError as error:
        raise BundleError(f"Cannot read --models {settings.models}: {error.strerror}.") from error
    folders = {
        path.name: path
        for path in inside
        if path.name in served or (path.name[0] != "." and os.access(path / MANIFEST, os.F_OK))
    }
    if not folders:
        is_one = (settings.models / MANIFEST).exists()
        remedy = "It is one itself: give it as --model." if is_one else "Give each a folder in it."
        raise BundleError(f"--models {settings.models} holds no bundle. {remedy}")
    return folders


def _log_failures(failures: Failures, served: Collection[str]) -> None:
    for key, cause in failures.items():
        subject = f"The model {key!r}" if key else "The model"
        outcome = "and the old one keeps serving" if key in served else "and is not served"
        logger.error("%s failed to load, %s. %s", subject, outcome, cause)


def refuse_if_none_serves(failures: Failures, served: Collection[str]) -> None:
    if not served:
        raise failures.get("") or BundleError("\n".join(f"{k}: {e}" for k, e in failures.items()))


class _Spooled:
    """Bytes in a temporary file that has no name, so they cost no memory and cannot be deleted."""

    def __init__(self, content: bytes) -> None:
        self._file: IO[bytes] = io.BytesIO(content)  # While the disk is full.
        self._reading = threading.Lock()
        with suppress(OSError), ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(content)
            file.flush()
            self._file = file
            finalize(self, stack.pop_all().close)

    def read(self) -> bytes:
        with self._reading:
            self._file.seek(0)
            return self._file.read()


_BACKBONES = WeakValueDictionary[str, _Spooled]()  # By id.


class StoredBundle:
    """The supervisor's copy, so that any worker gets the same model whatever the folder holds."""

    def __init__(self, bundle: Bundle) -> None:
        self.backbone_id, self._backbone = "", None
        if split := bundle.split:
            self.backbone_id = split.backbone_id
            self._backbone = _BACKBONES.get(split.backbone_id) or _Spooled(split.backbone)
            _BACKBONES[split.backbone_id] = self._backbone
            bundle = replace(bundle, split=replace(split, backbone=b""))
        self._rest = _Spooled(pickle.dumps(bundle))

    def backbone(self) -> bytes:
        return self._backbone.read() if self._backbone else b""

    def without_backbone(self) -> Bundle:
        bundle: Bundle = pickle.loads(self._rest.read())
        return bundle


class Version(NamedTuple):
    classes: list[str]
    stamp: object  # Of its folder.


@dataclass
class Change:
    found: dict[str, Version] = field(default_factory=dict)  # New, or changed.
    gone: list[str] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)


class Repository:
    def __init__(self, settings: Settings) -> None:
        self.served: dict[str, Version] = {}
        self.reloads: Reloads = {}
        self._settings = settings

    def scan(self, change: Change) -> Iterator[tuple[str, Bundle]]:
        """Reads the bundles that are new or changed, one at a time, and fills in `change`."""
        try:
            folders = model_folders(self._settings, self.served)
        except BundleError as error:  # An empty folder is more often a lost mount than a wish.
            change.failures = dict.fromkeys(self.served or [""], bare(error))
            return
        change.gone = [key for key in self.served if key not in folders]
        for key, folder in folders.items():
            stamp = _stamp(folder)
            if key and key in self.served and self.served[key].stamp == stamp:  # Its drift goes on.
                continue
            try:
                bundle = self._read(key, folder)
            except DemurError as error:
                change.failures[key] = bare(error)
            else:
                change.found[key] = Version(bundle.manifest.classes, stamp)
                yield key, bundle

    def _read(self, key: str, folder: Path) -> Bundle:
        if key in get_args(Purpose) or printable(key) != key:
            raise BundleError(f"{key!r} cannot be a model's name. Rename its folder.")
        try:
            bundle = read_bundle(folder).shareable()
        except DemurError:
            raise
        except Exception as error:
            raise BundleError(f"{folder} cannot be read: {error!r}.") from error
        classes, captures = set(bundle.manifest.classes), self._settings.capture
        if key in self.served and classes.isdisjoint(self.served[key].classes):
            raise BundleError(
                f"{folder} shares no class with the bundle that it would replace, so it seems to "
                "be another product's. If you mean it, restart the service."
            )
        earlier = served_bundles(captures / key) if captures and key else []
        if captures and earlier and classes.isdisjoint(earlier[-1].classes):
            raise BundleError(
                f"{folder} shares no class with the model whose captures are in {captures / key}."
                " Give it another name."
            )
        return bundle

    def commit(self, change: Change) -> list[str]:
        """Once the workers' failures are in it too. Returns the keys that get a new bundle."""
        if not (self.served.keys() - change.gone or change.found.keys() - change.failures):
            kept = BundleError("Its folder has gone, but no other model would be left.")
            change.failures, change.gone = change.failures | dict.fromkeys(change.gone, kept), []
        _log_failures(change.failures, self.served)
        loaded = {k: stored for k, stored in change.found.items() if k not in change.failures}
        outcomes = {key: "replaced" if key in self.served else "added" for key in loaded}
        outcomes |= dict.fromkeys(change.gone, "dropped") | dict.fromkeys(change.failures, "failed")
        for key, outcome in outcomes.items():
            cause = str(change.failures[key]) if key in change.failures else None
            reload = Reload(time=datetime.now(UTC), outcome=outcome, cause=cause)
            self.reloads[key] = [*self.reloads.pop(key, []), reload][-MAX_RELOADS:]
        self.reloads = dict(list(self.reloads.items())[-MAX_NAMES:])
        self.served = {k: v for k, v in (self.served | loaded).items() if k not in change.gone}
        return list(loaded)


def _stamp(folder: Path) -> object:
    """It changes when any file of the folder does."""
    with suppress(OSError):
        found = {path.name: path.stat() for path in folder.iterdir()}
        return {name: (s.st_ino, s.st_size, s.st_ctime_ns) for name, s in found.items()}
    return object()
