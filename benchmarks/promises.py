"""How often the promises fail, over calibration sets drawn with replacement from one pool.

The pool is the bundle's calibration images and its test images, so the true rates are known.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scoring import print_figures
from demur.bundle.folder import read_bundle, read_extra
from demur.data.cache import Cache, default_folder
from demur.data.samples import chunks, label_indices, load_pixels
from demur.data.selection import SEEN, SeenImages, select
from demur.data.sources import read_dataset
from demur.errors import PromiseError
from demur.inference.predictor import Predictor
from demur.promises.evidence import Calibration, Rows
from demur.promises.rates import Rates
from demur.promises.risk_control import derive_promises
from demur.training.options import DataOptions

DRAWS = 200


def pool_of(folder: Path, data: str) -> tuple[Calibration, Rows]:
    bundle = read_bundle(folder)
    predictor, classes = Predictor(bundle), bundle.manifest.classes
    dataset = read_dataset(DataOptions(data=data), Cache(default_folder()), keep_loose=False)
    seen = SeenImages.from_bytes(read_extra(folder, bundle.manifest, SEEN) or b"")
    parts = [bundle.calibration.rows]
    for batch in chunks(select(dataset, classes, seen).samples):
        outputs = predictor.run(load_pixels(batch, bundle.manifest.decode))
        parts.append(Rows.of(outputs, label_indices(batch, classes)))
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return bundle.calibration, Rows(*map(np.concatenate, columns))


def try_promises(calibration: Calibration, pool: Rows, rates: Rates) -> dict[str, str]:
    random, refused = np.random.default_rng(0), 0
    outcomes: list[tuple[Any, ...]] = []
    for _ in range(DRAWS):
        rows = pool[random.integers(len(pool), size=len(calibration.rows))]
        try:
            promises = derive_promises(replace(calibration, rows=rows), rates)
        except PromiseError:
            refused += 1
            outcomes.append((False, False, np.nan, 0))  # It promises nothing, and accepts nothing.
            continue
        flagged = pool.ood_score > promises.ood_rate.threshold
        accepted = ~flagged & (pool.confidence >= promises.max_error.threshold)
        covered = ~pool.wrong | (pool.label_probability >= promises.coverage.threshold)
        too_many = flagged.mean() > promises.ood_rate.rate
        too_wrong = pool.wrong[accepted].sum() > promises.max_error.rate * accepted.sum()
        outcomes.append((too_many, too_wrong, covered.mean(), accepted.mean()))
    flags, errors, coverage, acceptance = np.transpose(outcomes)
    return {
        "rate refused": f"{refused} of {DRAWS} times",
        "false-flag promise failed": f"{flags.sum():.0f} times",
        "accepted-error promise failed": f"{errors.sum():.0f} times",
        "mean coverage": f"{np.nanmean(coverage):.2%}",
        "accepted": f"{acceptance.mean():.1%} on average, {acceptance.min():.1%} at least",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", help="what the bundle was fitted on")
    arguments = parser.parse_args()
    calibration, pool = pool_of(arguments.model, arguments.data)
    print(f"{len(calibration.rows):,} images a draw, from a pool of {len(pool):,}.")
    for name, rates in (("Default rates", Rates()), ("--max-error 0.05", Rates(max_error=0.05))):
        print(f"\n{name}")
        print_figures(try_promises(calibration, pool, rates))


if __name__ == "__main__":
    main()
