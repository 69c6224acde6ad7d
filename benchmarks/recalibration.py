"""Breaks a bundle's promises with noise, calibrates on 1,000 noisy images, and asks again."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.scoring import print_figures, score
from demur.bundle.folder import read_manifest
from demur.cli import main as demur
from demur.data.cache import Cache, default_folder
from demur.data.options import DataOptions
from demur.data.samples import load_pixels
from demur.data.sources import load_dataset
from demur.training.splits import split
from tests.harness.server import png, serve

CALIBRATION_IMAGES = 1000
NOISE = 0.04  # Of the pixels' range.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a bundle of a given model, fitted at seed 0")
    parser.add_argument("data", help="the data that it was fitted on")
    arguments = parser.parse_args()
    dataset = load_dataset(DataOptions(data=arguments.data), Cache(default_folder()))
    random = np.random.default_rng(0)
    test = split(dataset, "probably_seen", seed=0).test
    test = [test[position] for position in random.permutation(len(test))]
    clean = load_pixels(test, read_manifest(arguments.model).decode)
    noisy = random.normal(clean, 255 * NOISE).round().clip(0, 255).astype(np.uint8)
    labels = [sample.label for sample in test]
    rest = [png(image) for image in noisy[CALIBRATION_IMAGES:]]

    with TemporaryDirectory() as folder:
        traffic, new = Path(folder, "traffic.npz"), Path(folder, "calibrated")
        np.savez(traffic, x=noisy[:CALIBRATION_IMAGES], y=labels[:CALIBRATION_IMAGES])
        demur(
            [
                "calibrate",
                str(arguments.model),
                "--data",
                str(traffic),
                "--out",
                str(new),
                "--max-error",
                "auto",
            ]
        )
        for title, bundle in (("Before", arguments.model), ("After", new)):
            with serve(bundle) as server:
                model = server.client.get("/model").json()
                print(f"\n{title}, through HTTP, on the other noisy images")
                print_figures(score(server.answers(rest), labels[CALIBRATION_IMAGES:], model))


if __name__ == "__main__":
    main()
