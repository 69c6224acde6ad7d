"""The folder that a fit writes and the service reads: its manifest, files and shipped copies."""

import ctypes
import hashlib
import json
import os
import secrets
import shutil
import sys
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock
from pydantic import AfterValidator, Field, JsonValue, ValidationError

from demur.bundle import migration
from demur.bundle.split import SplitGraph, split_graph
from demur.errors import BundleError
from demur.images.decoding import DecodeRule
from demur.promises.evidence import Calibration, Probes, Rows, ThresholdGrid
from demur.promises.terms import Terms
from demur.tensors import Precision, from_npz, to_npz

FORMAT_VERSION = 3

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]

MANIFEST = "manifest.json"
GRAPH = "model.onnx"
CALIBRATION = "calibration.npz"
REPORT = "report.html"
EXPLANATION = "explanation.npz"
FEATURES = "features.npz"
WEIGHTS = "module.safetensors"

_STAGING_LOCK = ".demur-lock"
_SHIPPED = Path(__file__).parents[1] / "models"

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class Manifest(Terms, frozen=True):
    format_version: int = Field(
        FORMAT_VERSION,
        description="The version of the bundle's format. Demur reads older ones, and refuses "
        "newer ones.",
    )
    name: str = Field(
        min_length=1,
        description="The name of the output folder when the bundle was made. It begins the "
        "`model` of every answer.",
    )
    members: list[str] = Field(min_length=1, description="Whose softmaxes are averaged.")
    ood_components: list[str] = Field(
        description="The names of the scores that make up `ood_score`, in the order in which the "
        "graph gives them."
    )
    decode: DecodeRule = Field(description="How an image is cropped and resized for the model.")
    max_batch: int = Field(ge=1, le=4096, description="The largest batch the graph was checked at.")
    precision: Precision = Field("fp32", description="The backbone's. The rest is always fp32.")
    backbone_temperature: float = Field(
        gt=0, description="Plain temperature scaling of the backbone: the baseline in reports."
    )
    fitted_corruptions: list[str] = Field(
        [], description="The kinds of corruption that the fit saw, which reports set apart."
    )
    provenance: dict[str, JsonValue] = Field(
        {}, description="A record for people of how it was made."
    )
    checksums: dict[FileName, str] = Field({}, description="The SHA-256 of each other file.")


@dataclass(frozen=True)
class Bundle:
    """The part of a bundle that serving needs."""

    manifest: Manifest
    graph: bytes
    calibration: Calibration
    probes: Probes
    explanation: bytes | None = None  # Read only when an explanation is asked for.
    split: SplitGraph | None = None  # In the place of `graph`, which is then empty.

    def shareable(self) -> Self:
        """With a large backbone apart, which a service holds once for all its bundles."""
        split = split_graph(self.graph)
        return replace(self, graph=b"", split=split) if split else self

    def graph_pieces(self) -> Iterable[bytes | memoryview]:
        return self.split.pieces() if self.split else [self.graph]


def read_bundle(folder: Path) -> Bundle:
    manifest = read_manifest(folder)
    graph = _read_checked(folder, GRAPH, manifest)

    def section(name: str, kind: Any) -> Any:
        values = (arrays[f"{name}.{field.name}"] for field in fields(kind))
        return kind(*(each if each.ndim else each.item() for each in values))

    try:
        arrays = from_npz(_read_checked(folder, CALIBRATION, manifest))
        if manifest.format_version < FORMAT_VERSION:
            arrays, held = migration.calibration(arrays)
            manifest = manifest.model_copy(update={"held": held})
        earlier = section("earlier", Rows) if "earlier.label" in arrays else None
        calibration = Calibration(section("rows", Rows), section("grid", ThresholdGrid), earlier)
        probes = section("probes", Probes)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BundleError(f"{folder / CALIBRATION} is damaged: {error}") from error
    return Bundle(manifest, graph, calibration, probes, read_extra(folder, manifest, EXPLANATION))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise BundleError(
            f"{folder} is not a bundle: there is no {path}. Name a folder that `demur fit` wrote, "
            "or a shipped bundle such as `mnist`."
        )
    try:
        document = json.loads(_read(path))
        version = document["format_version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BundleError(f"{path} is not a Demur manifest ({error!r}).") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise BundleError(
            f"{folder} has format version {version!r}, and this Demur reads up to "
            f"{FORMAT_VERSION}. Upgrade Demur."
        )
    try:
        return Manifest.model_validate(
            migration.manifest(document) if version < FORMAT_VERSION else document
        )
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise BundleError(f"{path} is damaged at {place!r}: {problem['msg']}.") from error


def read_extras(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    """The files that serving does not need, as far as they are there."""
    names = [name for name in manifest.checksums if name not in (GRAPH, CALIBRATION, EXPLANATION)]
    found = {name: read_extra(folder, manifest, name) for name in names}
    return {name: content for name, content in found.items() if content is not None}


def read_extra(folder: Path, manifest: Manifest, name: str) -> bytes | None:
    if name not in manifest.checksums or not (folder / name).exists():
        return None
    content = _read_checked(folder, name, manifest)
    if manifest.format_version < FORMAT_VERSION and name == FEATURES:
        return migration.features(content, perhaps_seen=manifest.obstacle is not None)
    is_renamed = manifest.format_version < FORMAT_VERSION and name == WEIGHTS
    return migration.weights(content) if is_renamed else content


def write_bundle(folder: Path, bundle: Bundle, extras: Mapping[str, bytes]) -> None:
    """`extras` are the files that serving does not need, by name."""
    check_destination(folder)
    sections = vars(bundle.calibration) | {"probes": bundle.probes}
    arrays = {f"{s}.{k}": v for s, part in sections.items() if part for k, v in vars(part).items()}
    files = {GRAPH: bundle.graph, CALIBRATION: to_npz(arrays), **extras}
    if bundle.explanation:
        files[EXPLANATION] = bundle.explanation
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = bundle.manifest.model_copy(
        update={"checksums": checksums, "format_version": FORMAT_VERSION}
    )
    files[MANIFEST] = f"{manifest.model_dump_json(indent=2)}\n".encode()
    try:
        replace_folder(folder, files)
    except OSError as error:
        raise BundleError(f"Cannot write the bundle to {folder}: {error.strerror}.") from error


def check_destination(folder: Path, made_from: Path | None = None) -> None:
    """Only a bundle's own files may be replaced by a new bundle."""
    if made_from and folder.resolve() == made_from.resolve():
        raise BundleError(
            "--out must be another folder, so that you can go back to the old bundle."
        )
    parent = next(path for path in (*folder.resolve().parents, folder.resolve()) if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise BundleError(f"Cannot write {folder}: {parent} is not a folder that you may write to.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise BundleError(f"{folder} is a file, and a bundle is a folder. Choose another --out.")
    present = {path.name for path in folder.iterdir()} - {".DS_Store"}
    owned = {MANIFEST, *read_manifest(folder).checksums} if MANIFEST in present else set()
    if foreign := sorted(present - owned):
        raise BundleError(
            f"{folder} holds files that are no part of a bundle ({', '.join(foreign[:3])}), and "
            "writing one there would delete them. Move them, or choose another --out."
        )


def _read_checked(folder: Path, name: str, manifest: Manifest) -> bytes:
    content = _read(folder / name)
    if hashlib.sha256(content).hexdigest() != manifest.checksums.get(name):
        raise BundleError(
            f"{folder / name} does not match its checksum in {MANIFEST}: it is damaged, or comes "
            "from another bundle. Copy the whole bundle again."
        )
    return content


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror}.") from error


def locate(model: Path) -> Path:
    """A bare name such as `mnist` is the shipped bundle, unless a bundle of that name is here."""
    is_shipped = str(model) in {folder.name for folder in _SHIPPED.glob("*")}
    if is_shipped and not (model / MANIFEST).exists():
        return (_SHIPPED / model).resolve()
    return model.expanduser()


BundlePath = Annotated[Path, AfterValidator(locate)]


def replace_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make `folder` hold exactly `files`. A failure or a kill leaves what was there before."""
    folder = folder.resolve()
    _delete_abandoned(folder.parent)
    staging = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    in_use = FileLock(staging.with_name(staging.name + _STAGING_LOCK)).acquire().lock
    try:
        staging.mkdir()
        for name, content in files.items():
            with (staging / name).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        if not folder.exists():
            staging.rename(folder)
        elif not _exchange(staging, folder):
            _swap_in_two_steps(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        in_use.release()
        Path(in_use.lock_file).unlink(missing_ok=True)


def _delete_abandoned(parent: Path) -> None:
    """The staging folders there whose writers were killed."""
    for lock in parent.glob(f".*{_STAGING_LOCK}"):
        with suppress(OSError):  # It is being written now, or is another user's.
            FileLock(lock, blocking=False).acquire().lock.release()
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one atomic step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _swap_in_two_steps(staging: Path, folder: Path) -> None:
    """A kill between the steps leaves the old folder intact under a `.previous` name."""
    previous = staging.with_name(f"{staging.name[1:]}.previous")
    folder.rename(previous)
    try:
        staging.rename(folder)
    except BaseException:
        previous.rename(folder)
        raise
    shutil.rmtree(previous, ignore_errors=True)
