"""Heat maps of defective magnetic tiles against their masks, beside a blob in the centre.

The list has `path`, `label` and `group`. Even groups are fitted on, and odd ones measured.
"""

import argparse
import csv
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score

import demur
from benchmarks.feedback import run
from demur.inference.explanation import HEAT_SIDE
from demur.tensors import Floats, Mask

FLAWLESS = "Free"
TOLERANCE = 2  # Cells of the map by which its hottest may miss the mask: 8 pixels of 224.


def defect_of(photograph: Path) -> Mask:
    with Image.open(photograph.with_suffix(".png")) as mask:
        cells = mask.convert("L").resize((HEAT_SIDE, HEAT_SIDE), Image.Resampling.BOX)
    return np.asarray(cells) > 32


def scores(heat: Floats, defect: Mask) -> tuple[bool, float]:
    """The pointing game (Zhang et al., 2016), and the AUROC over the cells."""
    near = Image.fromarray(255 * defect.astype(np.uint8))
    near = near.filter(ImageFilter.MaxFilter(2 * TOLERANCE + 1))
    return bool(np.asarray(near).flat[heat.argmax()]), roc_auc_score(defect.ravel(), heat.ravel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `demur fit`.")
    parser.add_argument("list", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the bundle")
    arguments, flags = parser.parse_known_args()
    rows = list(csv.DictReader(arguments.list.read_text().splitlines()))
    even, odd = ([row for row in rows if int(row["group"][1:]) % 2 == n] for n in (0, 1))
    with (table := arguments.out.with_suffix(".csv")).open("w", newline="") as file:
        csv.writer(file).writerows([even[0], *(row.values() for row in even)])
    flags += ["--image-root", arguments.images, "--corrupted-images", "0"]
    run("fit", "--data", table, "--out", arguments.out, *flags)

    model = demur.load(arguments.out)
    across = np.linspace(-1, 1, HEAT_SIDE)
    blob = np.exp(-(across[:, None] ** 2 + across**2))
    results: dict[str, list[tuple[bool, float]]] = {}
    for row in (row for row in odd if row["label"] != FLAWLESS):
        path = arguments.images / row["path"]
        if not (defect := defect_of(path)).any() or defect.all():
            continue
        answer = model.predict(path, explain=True)
        assert answer.explanation
        assert answer.explanation.heat_map
        maps = {"heat map": np.array(answer.explanation.heat_map.values), "centred blob": blob}
        for name, heat in maps.items():
            for part in ("all", *["rightly classified"] * (answer.label == row["label"])):
                results.setdefault(f"{name}, {part}", []).append(scores(heat, defect))
    for name, each in results.items():
        hits, aurocs = zip(*each, strict=True)
        print(f"{name}: {sum(hits)} of {len(hits)} hottest on the defect; AUROC {mean(aurocs):.2f}")


if __name__ == "__main__":
    main()
