"""How often the promises fail, over calibration sets drawn with replacement from one pool.

The pool is the bundle's calibration images and its test images, so the true rates are known.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scoring import print_figures
from demur.bundle.folder import read_bundle
from demur.data.options import DataOptions
from demur.data.samples import labels_of
from demur.data.seen import SeenImages
from demur.data.selection import run_on
from demur.data.sources import read_dataset
from demur.errors import PromiseError
from demur.inference.predictor import Predictor
from demur.promises.evidence import Rows
from demur.promises.rates import Rates
from demur.promises.risk_control import Certificate
from demur.training.evaluation.selection import select

DRAWS = 200


def pool_of(folder: Path, data: str) -> tuple[Certificate, Rows]:
    predictor = Predictor(read_bundle(folder))
    classes, seen = predictor.manifest.classes, SeenImages.read(folder, predictor.manifest)
    test = select(read_dataset(DataOptions(data=data)), classes, seen).samples
    rows = Rows.of(run_on(predictor, test), labels_of(test, classes))
    return predictor.certificate, predictor.certificate.calibration.rows + rows


def try_promises(own: Certificate, pool: Rows, rates: Rates) -> dict[str, str]:
    random, refused = np.random.default_rng(0), 0
    outcomes: list[tuple[Any, ...]] = []
    for _ in range(DRAWS):
        rows = pool[random.integers(len(pool), size=len(own.calibration.rows))]
        try:
            drawn = Certificate(replace(own.calibration, rows=rows), own.terms, rates)
        except PromiseError:
            refused += 1
            outcomes.append((False, False, np.nan, 0))  # It promises nothing, and accepts nothing.
            continue
        true, promises = drawn.rule.outcomes(pool), drawn.promises
        assert promises.max_error
        too_many = true.ood.mean() > promises.ood_rate.rate
        too_wrong = true.failures("max_error").counted.mean() > promises.max_error.rate
        outcomes.append((too_many, too_wrong, true.covered.mean(), 1 - true.deferred.mean()))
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
    own, pool = pool_of(arguments.model, arguments.data)
    print(f"{len(own.calibration.rows):,} images a draw, from a pool of {len(pool):,}.")
    for name, rates in (("Default rates", Rates()), ("--max-error 0.05", Rates(max_error=0.05))):
        print(f"\n{name}")
        print_figures(try_promises(own, pool, rates))


if __name__ == "__main__":
    main()
