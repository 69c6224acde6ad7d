"""`demur fit --dry-run`: what a fit has understood, before it spends any time on it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from demur.data.cache import Cache
from demur.data.samples import Dataset, Sample, flatten, group_shots, load_pixels, spread
from demur.errors import DemurError
from demur.images.decoding import DecodeRule, to_image
from demur.images.files import printable
from demur.promises.thresholds import upper_bound
from demur.terminal import new_table, show
from demur.training.backbones.backbone import Backbone, FeatureExtractor
from demur.training.backbones.classes import BackboneCheck, images_for_check
from demur.training.graph.surgery import Preprocessing
from demur.training.splits import Splits

SAMPLE = 96
_CLASSES_SHOWN = 40
_COLUMNS, _CELL, _CAPTION = 8, 160, 20


def describe_fit(
    dataset: Dataset,
    splits: Splits,
    preprocessing: Preprocessing,
    backbone: Backbone | None,
    cache: Cache,
    out: Path,
) -> None:
    """There is no `backbone` yet if the fit would train one."""
    parts = {
        "Train": splits.train,
        "Validation": splits.validation,
        "Calibration": splits.calibration,
        "Cross-fitted": splits.cross_fitted,
        "Test": splits.test,
    }
    counts = {name: Counter(s.label for s in samples) for name, samples in parts.items() if samples}
    calibrating = Counter(sample.label for sample in splits.calibrating)
    table = new_table("Class", *counts, "Lowest --max-miss")
    for name in dataset.classes[:_CLASSES_SHOWN]:
        cells = (f"{each[name]:,}" for each in counts.values())
        table.add_row(printable(name), *cells, _lowest_rate(calibrating[name]))
    totals = (f"{each.total():,}" for each in counts.values())
    table.add_row(f"All {len(dataset.classes):,}", *totals, "")
    show(table)

    _describe_images(
        dataset,
        preprocessing,
        out,
        f"Backbone: {_accuracy(backbone, splits, cache) if backbone else 'yet to be trained'}.",
        f"Within reach of {calibrating.total():,} calibration images: --ood-rate and --max-error "
        f"down to {_lowest_rate(calibrating.total())}, if the model makes no error on them.",
    )


def describe_inspection(
    dataset: Dataset, splits: Splits, test: list[Sample], preprocessing: Preprocessing, out: Path
) -> None:
    table = new_table("", "Teach", "Calibrate", "Test", "Lowest limit")
    for name, flag, is_good in (("Good", "--ood-rate", True), ("Defects", "--max-escape", False)):
        parts = splits.train + splits.cross_fitted, splits.held_out, test
        counts = [sum((each.label == dataset.good) == is_good for each in part) for part in parts]
        table.add_row(name, *(f"{n:,}" for n in counts), f"{flag}: {_lowest_rate(counts[1])}")
    show(table)
    _describe_images(dataset, preprocessing, out)


def _describe_images(dataset: Dataset, preprocessing: Preprocessing, out: Path, *more: str) -> None:
    objects = flatten(list(group_shots(dataset)))
    several = [shots for shots in objects if len(shots) > 1]
    largest = ", ".join(map(dataset.name_of, max(objects, key=len)[:3]))
    sheet = out.resolve().with_name(f"{out.resolve().name}-inputs.png")
    write_contact_sheet(dataset, preprocessing.rule, sheet)
    show(
        f"Objects: {len(objects):,}. {len(several):,} have several shots or copies"
        + (f", such as {largest}." if several else "."),
        f"Skipped: {dataset.skipped:,} files" + (", listed above." if dataset.skipped else "."),
        f"Input: {preprocessing}; {_framing(preprocessing.rule)}.",
        *more,
        f"Wrote {sheet}, with the pixels that the model will get. Nothing was fitted.",
    )


def _lowest_rate(images: int) -> str:
    return f"{np.ceil(1000 * upper_bound(0, images)) / 1000:g}" if images else "none"


def _framing(rule: DecodeRule) -> str:
    window = "the whole frame, stretched"
    if rule.pad:
        window = f"the {'region' if rule.region else 'whole frame'}, in its own shape"
    if rule.crop:
        window = f"{rule.crop:.0%} of {'each side' if rule.squash else 'a centred window'}"
    return f"{'grey' if rule.channels == 1 else 'colour'}; {window}; {rule.interpolation}"


def _accuracy(backbone: Backbone, splits: Splits, cache: Cache) -> str:
    """Never on test images, since a dry run is there to steer choices."""
    pool = splits.held_out + splits.train * backbone.needs_last_layer
    images = images_for_check(pool, SAMPLE)
    if not backbone.needs_last_layer:
        outputs = FeatureExtractor(backbone, cache)(images[:SAMPLE])
        accuracy = BackboneCheck.of(outputs).accuracy
        return f"{accuracy:.0%} right on the mean class, on {len(outputs)} held-out images"
    counts = Counter(sample.label for sample in images)
    tried = [name for name in counts if counts[name] >= 4][: SAMPLE // 5]
    if len(tried) < 2:
        return "it gets a new last layer, and there are too few images to try one"
    outputs = FeatureExtractor(backbone, cache)([each for each in images if each.label in tried])
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    said = cross_val_predict(probe, outputs.features, outputs.labels, cv=StratifiedKFold(4))
    return (
        f"a new last layer is {balanced_accuracy_score(outputs.labels, said):.0%} right, "
        f"cross-validated on only {len(outputs)} images of {len(tried)} classes; more do better"
    )


def write_contact_sheet(dataset: Dataset, rule: DecodeRule, path: Path) -> None:
    """A row for each class."""
    rows: dict[str, list[Sample]] = {name: [] for name in dataset.classes[:_CLASSES_SHOWN]}
    for sample in dataset.samples:
        rows.get(sample.label, []).append(sample)
    scale = _CELL / max(rule.width, rule.height)
    width, height = (max(1, round(scale * side)) for side in (rule.width, rule.height))
    sheet = Image.new("RGB", (_COLUMNS * (width + 4), len(rows) * (height + _CAPTION)), "#dddddd")
    for row, (name, samples) in enumerate(rows.items()):
        top = row * (height + _CAPTION)
        ImageDraw.Draw(sheet).text((2, top + 2), printable(name), "black", font_size=14)
        for column, image in enumerate(_as_given(spread(samples, _COLUMNS), rule)):
            resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
            sheet.paste(
                image.resize((width, height), resample), (column * (width + 4) + 2, top + _CAPTION)
            )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(path)
    except OSError as error:
        raise DemurError(f"Cannot write {path}: {error.strerror}.") from error


def _as_given(samples: Sequence[Sample], rule: DecodeRule) -> list[Image.Image]:
    return [to_image(pixels) for pixels in load_pixels(samples, rule)]
