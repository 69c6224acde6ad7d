"""Results on altered images: corrupted here, from the CIFAR-C files, or merely saved again."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from demur.bundle.folder import Manifest
from demur.data.files import class_name
from demur.data.samples import Sample, chunks, load_pixels, natural_order
from demur.data.selection import batch_size
from demur.errors import DataError
from demur.images.decoding import MAX_PIXELS, DecodeRule, decode, open_image, to_pixels
from demur.inference.devices import available_cores
from demur.promises.standing import share_of
from demur.tensors import Integers, Mask, Pixels
from demur.terminal import track
from demur.training.corruptions import KINDS, SEVERITIES, corrupt
from demur.training.evaluation.intervals import Draws, compare, draw_metrics
from demur.training.evaluation.metrics import ece_floor, matched_threshold
from demur.training.evaluation.results import (
    JPEG_QUALITY,
    MODELS,
    CorruptionGroup,
    Corruptions,
    Figures,
    Handling,
    Level,
    Model,
    Treatment,
)
from demur.training.evaluation.scores import Scorer, Scores, join
from demur.training.evaluation.selection import Selection

CELLS = len(KINDS) * len(SEVERITIES)

_LABELS = "labels.npy"
_UNMATCHED = (
    "The CIFAR-C images are copies of CIFAR's test images. They could not be matched with the "
    "data's, so any whose original the fit used for validation or calibration were scored too."
)


class Batch(NamedTuple):
    kind: str
    severity: int
    pixels: Pixels
    labels: Integers


@dataclass(frozen=True)
class Corrupted:
    """Every kind and severity shows the same images in the same order."""

    batches: Iterable[Batch]
    published: bool = False
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Cell:
    kind: str
    severity: int
    scores: Scores
    draws: Draws


def generate(samples: Sequence[Sample], labels: Integers, rule: DecodeRule, seed: int) -> Corrupted:
    def batches() -> Iterator[Batch]:
        steps = chunks(range(len(samples)), min(64, batch_size(rule)))
        for rows in track(steps, f"Scoring {CELLS * len(samples):,} corrupted copies"):
            pixels = load_pixels([samples[row] for row in rows], rule)
            for kind, severity in product(KINDS, SEVERITIES):
                damaged = corrupt(pixels, kind, severity, (seed << 32) + rows[0])
                yield Batch(kind, severity, damaged, labels[list(rows)])

    return Corrupted(batches())


def evaluate_corruptions(predictor: Scorer, corrupted: Corrupted, seed: int) -> Corruptions:
    parts = defaultdict(list)
    for kind, severity, pixels, labels in corrupted.batches:
        parts[kind, severity].append(replace(Scores.of(predictor, pixels, labels), detectors={}))
    cells = []
    for kind, severity in list(parts):
        scores = join(parts.pop((kind, severity)))
        # One seed draws the same images in every cell, as their copies are not independent.
        cells.append(_Cell(kind, severity, scores, draw_metrics(scores, seed)))
    fitted = predictor.manifest.fitted_corruptions
    return Corruptions(
        published=corrupted.published,
        images=len(cells[0].scores),
        doubts=corrupted.doubts,
        unseen=_group([cell for cell in cells if cell.kind not in fitted]),
        fitted=_group([cell for cell in cells if cell.kind in fitted]),
        cells={
            kind: {cell.severity: _level([cell]) for cell in each}
            for kind, each in _by_kind(cells).items()
        },
    )


def _group(cells: Sequence[_Cell]) -> CorruptionGroup | None:
    if not cells:
        return None
    return CorruptionGroup(
        quality=compare(_mean_draws(cells), len(cells[0].scores)),
        overall=_level(cells),
        by_severity={s: _level([cell for cell in cells if cell.severity == s]) for s in SEVERITIES},
        by_kind={kind: _level(each) for kind, each in _by_kind(cells).items()},
    )


def _by_kind(cells: Sequence[_Cell]) -> Mapping[str, list[_Cell]]:
    kinds = defaultdict(list)
    for cell in cells:
        kinds[cell.kind].append(cell)
    return kinds


def _mean_draws(cells: Sequence[_Cell]) -> Draws:
    return {key: np.mean([cell.draws[key] for cell in cells], axis=0) for key in cells[0].draws}


def _level(cells: Sequence[_Cell]) -> Level:
    figures: Figures = defaultdict(dict)
    for (model, metric), draws in _mean_draws(cells).items():
        figures[model][metric] = float(draws[0])
    outcomes = [cell.scores.outcomes for cell in cells]
    return Level(
        figures=figures,
        flagged=float(np.mean([each.ood for each in outcomes])),
        deferred=float(np.mean([each.deferred for each in outcomes])),
        wrong_and_accepted=float(np.mean([each.wrong & ~each.deferred for each in outcomes])),
        ece_floor=float(np.mean([ece_floor(cell.scores.per_image["demur"]) for cell in cells])),
    )


def read_cifar_c(
    folder: Path, manifest: Manifest, selection: Selection, count: int | None
) -> Corrupted:
    """`labels.npy`, and a `KIND.npy` for each kind, with the test images at all five severities.

    The files are checked now, and read only as they are scored.
    """
    labels = _read_labels(folder / _LABELS, manifest.classes)
    paths = [path for path in sorted(folder.glob("[!.]*.npy")) if path.name != _LABELS]
    if not paths:
        raise DataError(f"{folder} has no file of images, such as fog.npy, beside {_LABELS}.")
    for path in paths:
        _open_images(path, len(labels))
    fair = _fair_rows([manifest.classes[label] for label in labels], selection)
    rows = (list(range(len(labels))) if fair is None else fair)[:count]
    rule = manifest.decode

    def batches() -> Iterator[Batch]:
        for path, severity in track(list(product(paths, SEVERITIES)), "Scoring CIFAR-C"):
            images = _open_images(path, len(labels))[severity - 1]
            for some in map(list, chunks(rows, batch_size(rule))):
                pixels = np.stack([to_pixels(Image.fromarray(x), rule) for x in images[some]])
                yield Batch(class_name(path.stem), severity, pixels, labels[some])

    return Corrupted(batches(), published=True, doubts=[_UNMATCHED] * (fair is None))


def _read_labels(path: Path, classes: list[str]) -> Integers:
    """CIFAR numbers its classes in the order of their names, and a bundle need not."""
    numbers = _open(path).ravel()
    repeats = len(SEVERITIES)
    once = numbers[: len(numbers) // repeats]
    if numbers.dtype.kind not in "iu" or not np.array_equal(numbers, np.tile(once, repeats)):
        raise DataError(f"{path} is not CIFAR-C's: it must hold the same labels five times over.")
    if not np.array_equal(found := np.unique(once), np.arange(len(classes))):
        raise DataError(
            f"{path} must number the model's {len(classes)} classes from 0, and it has "
            f"{len(found)} labels, {found[:5].tolist()}…. Is it for the other CIFAR?"
        )
    return np.take([classes.index(name) for name in natural_order(classes)], once)


def _fair_rows(names: list[str], selection: Selection) -> list[int] | None:
    """The rows whose originals were selected, if the data has them in CIFAR's own order."""
    originals = selection.dataset.test or selection.dataset.train
    if [sample.label for sample in originals] != names:
        return None
    rows = {sample: row for row, sample in enumerate(originals)}
    return [rows[sample] for sample in selection.samples if sample in rows] or None


def _open_images(path: Path, each: int) -> NDArray[np.uint8]:
    """(severities, each, height, width, 3)."""
    images = _open(path)
    rows = len(SEVERITIES) * each
    if images.dtype != np.uint8 or images.shape[::3] != (rows, 3) or images.ndim != 4:
        raise DataError(
            f"{path} is {images.dtype} of shape {images.shape}. To match {_LABELS} it must be "
            f"uint8 of shape ({rows}, H, W, 3)."
        )
    return images.reshape(len(SEVERITIES), each, *images.shape[1:])


def _open(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. --cifar-c takes the folder "
            "that CIFAR-10-C.tar or CIFAR-100-C.tar unpacks to."
        ) from error


def evaluate_handling(
    predictor: Scorer, samples: Sequence[Sample], labels: Integers, clean: Scores
) -> dict[Treatment, Handling]:
    """Saving again should flag nothing. `samples` are the first of those that `clean` scored."""
    if not samples:
        return {}
    rule = predictor.manifest.decode
    parts: defaultdict[Treatment, list[Scores]] = defaultdict(list)
    with ThreadPoolExecutor(available_cores()) as pool:
        for rows in track(chunks(range(len(samples)), batch_size(rule)), "Saving images again"):
            copies = list(pool.map(lambda row: _copies(samples[row], rule), rows))
            for treatment in copies[0]:
                pixels = np.stack([each[treatment] for each in copies])
                parts[treatment].append(Scores.of(predictor, pixels, labels[list(rows)]))
    scored: dict[Treatment, Scores] = {"unchanged": clean}
    scored |= {treatment: join(each) for treatment, each in parts.items()}
    return {name: _summarise(each, clean, len(samples)) for name, each in scored.items()}


def whole_frame(sample: Sample, rule: DecodeRule) -> Image.Image:
    """Upright and opaque. A large one is reduced to twice the detail that the model sees."""
    width, height = _upright_size(sample, rule)
    detail = min(width / rule.width, height / rule.height) * (rule.crop or 1)
    scale = min(1, 2 / detail)
    size = {"width": max(1, round(scale * width)), "height": max(1, round(scale * height))}
    return Image.fromarray(
        sample.pixels(rule.model_copy(update={**size, "channels": 3, "crop": None}))
    )


def saved(image: Image.Image, kind: str, **settings: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def _copies(sample: Sample, rule: DecodeRule) -> dict[Treatment, Pixels]:
    image = whole_frame(sample, rule)
    enlarged = image.resize((2 * image.width, 2 * image.height), Image.Resampling.BICUBIC)
    jpeg = saved(image, "JPEG", quality=JPEG_QUALITY)
    return {"jpeg": decode(jpeg, rule), "enlarged": to_pixels(enlarged, rule)}


def _upright_size(sample: Sample, rule: DecodeRule) -> tuple[int, int]:
    if not isinstance(sample.source, Path):
        return sample.source.shape[1], sample.source.shape[0]
    with open_image(sample.source.read_bytes(), rule, MAX_PIXELS) as opened:
        with suppress(Exception):  # Malformed EXIF must not fail good pixels.
            if opened.image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                return opened.image.height, opened.image.width
        return opened.image.size


def _summarise(scores: Scores, clean: Scores, count: int) -> Handling:
    false_flags = int(clean.outcomes.ood[:count].sum())

    def flagged(model: Model) -> Mask:
        if model == "demur":
            return scores.outcomes.ood[:count]
        threshold = matched_threshold(clean.detectors[f"{model}.msp"][:count], false_flags)
        return scores.detectors[f"{model}.msp"][:count] > threshold

    return Handling(
        flagged={model: share_of(flagged(model)) for model in MODELS},
        accuracy={model: scores.per_image[model].right[:count].mean() for model in MODELS},
    )
