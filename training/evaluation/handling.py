"""What images go through on their way to a service, none of which should make them foreign."""

import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from service.core.arrays import Integers, Mask
from service.core.images import MAX_PIXELS, DecodeRule, decode, open_image
from service.core.predictor import Predictor
from training.data.samples import Sample, chunks
from training.evaluation.ranking import matched_threshold
from training.evaluation.results import JPEG_QUALITY, MODELS, Handling, Model, Treatment
from training.evaluation.scores import Scores, batch_size, join
from training.evaluation.shares import share_of
from training.progress import track


def try_handling(
    predictor: Predictor, samples: Sequence[Sample], labels: Integers, clean: Scores
) -> dict[Treatment, Handling]:
    """`samples` are the first of those that `clean` scored."""
    rule = predictor.manifest.decode
    parts: defaultdict[Treatment, list[Scores]] = defaultdict(list)
    for rows in track(chunks(range(len(samples)), batch_size(rule)), "Saving images again"):
        copies = [_copies(whole_frame(samples[row], rule)) for row in rows]
        for treatment in copies[0]:
            pixels = np.stack([decode(files[treatment], rule) for files in copies])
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


def _copies(image: Image.Image) -> dict[Treatment, bytes]:
    enlarged = image.resize((2 * image.width, 2 * image.height), Image.Resampling.BICUBIC)
    return {"jpeg": saved(image, "JPEG", quality=JPEG_QUALITY), "enlarged": saved(enlarged, "BMP")}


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
        accuracy={model: scores.grades[model].right[:count].mean() for model in MODELS},
    )
