"""Measures the alerts on simulated MNIST traffic: false alarms, class mixes, time to notice."""

import argparse
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from demur.bundle.folder import read_bundle
from demur.inference.predictor import Predictor
from demur.promises.evidence import Rows
from demur.promises.rates import Rates
from demur.promises.risk_control import Certificate
from demur.tensors import Integers, Mask, Pixels
from tests.harness.drift_rules import LONG, firing
from tests.harness.drift_traffic import SimulatedService

DAY = 24 * 60
LOADS = {"1 a minute": 1, "1 a second": 60, "10 a second": 600}
# Calibration images, and their --ood-rate. None is the bundle's own, with its own rate.
CALIBRATIONS = {None: None, 5000: 0.01, 1000: 0.01, 200: 0.05, 60: 0.05}
TRIALS = 10


@dataclass(frozen=True)
class Experiment:
    predictor: Predictor
    digits: Rows
    random: np.random.Generator

    def service(self, size: int | None) -> SimulatedService:
        """A service calibrated on `size` images drawn afresh from the digits."""
        calibration, promises = self.predictor.certificate.calibration, self.predictor.promises
        if size:
            rows = self.digits[self.random.integers(len(self.digits), size=size)]
            calibration = replace(calibration, rows=rows)
            rates = Rates(ood_rate=CALIBRATIONS[size])
            promises = Certificate(calibration, self.predictor.manifest, rates).promises
        classes = self.predictor.manifest.classes
        return SimulatedService(calibration.rows, promises, classes, self.random)

    def false_alarms(self, size: int | None, load: int, days: int) -> Counter[str]:
        alarms: Counter[str] = Counter()
        for _ in range(days):
            service = self.service(size)
            alarms += onsets(firing(service.receive(self.digits, load, DAY), service.promised))
        return alarms

    def change(self, size: int | None, load: int, later: Rows) -> tuple[dict[str, Mask], Integers]:
        """Both windows fill with digits, and then the traffic changes for as long again.

        Gives, for each minute since the change, what fires and how many images have come.
        """
        service = self.service(size)
        before, after = service.receive(self.digits, load, LONG), service.receive(later, load, LONG)
        fired = firing(before.then(after), service.promised)
        return {name: when[LONG:] for name, when in fired.items()}, after.predictions.cumsum(
            dtype=int
        )

    def class_mixes(self, size: int | None, load: int) -> str:
        """Each digit in turn becomes half of the traffic, and all of it."""
        paged: dict[str, list[str]] = {"half": [], "all": []}
        for digit in range(10):
            own, rest = (np.flatnonzero((self.digits.label == digit) == side) for side in (1, 0))
            mixes = {"half": np.concatenate([np.resize(own, len(rest)), rest]), "all": own}
            for share, which in mixes.items():
                if alarms := onsets(self.change(size, load, self.digits[which])[0]):
                    paged[share].append(f"{digit}: {'+'.join(alarms)}")
        return "; ".join(f"{share} {len(found)}/10 {found or ''}" for share, found in paged.items())

    def images_to_notice(self, size: int | None, load: int, later: Rows) -> str:
        waits: dict[str, list[int]] = {}
        for _ in range(TRIALS):
            fired, images = self.change(size, load, later)
            for name, when in {"any": np.any(list(fired.values()), axis=0), **fired}.items():
                waits.setdefault(name, []).extend(images[when][:1])
        return "; ".join(
            f"{name} {np.median(found):,.0f} ({len(found)}/{TRIALS})" if found else f"{name} never"
            for name, found in waits.items()
        )


def onsets(fired: dict[str, Mask]) -> Counter[str]:
    starts = {name: np.diff(when.astype(int), prepend=0) > 0 for name, when in fired.items()}
    return +Counter({name: int(when.sum()) for name, when in starts.items()})


def score(predictor: Predictor, images: Pixels, labels: Integers) -> Rows:
    return Rows.of(predictor.run(images[..., None]), labels)


def shifts(
    predictor: Predictor, digits: Pixels, labels: Integers, fashion: Pixels
) -> dict[str, Rows]:
    mixed = digits.copy()
    mixed[::10] = fashion[: len(mixed[::10])]
    images = {"10% Fashion-MNIST": mixed}
    for degrees in (10, 20, 45):
        rotated = [Image.fromarray(x).rotate(degrees, Image.Resampling.BILINEAR) for x in digits]
        images[f"rotated by {degrees}°"] = np.stack([np.asarray(x) for x in rotated])
    return {name: score(predictor, pixels, labels) for name, pixels in images.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["false-alarms", "class-mix", "notice"])
    parser.add_argument("mnist", type=Path, help="a .npz with x_test and y_test")
    parser.add_argument("fashion", type=Path, help="a .npz with Fashion-MNIST's x_test")
    parser.add_argument("--model", type=Path, default=Path("models/mnist"))
    parser.add_argument("--days", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    predictor = Predictor(read_bundle(arguments.model), device="cpu")
    with np.load(arguments.mnist) as mnist:
        images, labels = mnist["x_test"], mnist["y_test"]
    random = np.random.default_rng(arguments.seed)
    experiment = Experiment(predictor, score(predictor, images, labels), random)

    if arguments.part == "notice":
        fashion = np.load(arguments.fashion)["x_test"]
        for shift, rows in shifts(predictor, images, labels, fashion).items():
            print(f"{shift}: {rows.wrong.mean():.1%} of the answers are wrong")
            for size in (5000, 200):
                for pace, load in LOADS.items():
                    print(f"  {size}, {pace}: {experiment.images_to_notice(size, load, rows)}")
        return
    for images_drawn in CALIBRATIONS:
        for pace, load in LOADS.items():
            if arguments.part == "class-mix":
                result = experiment.class_mixes(images_drawn, load)
            else:
                alarms = experiment.false_alarms(images_drawn, load, arguments.days)
                result = f"{alarms.total()} in {arguments.days} days {dict(alarms) or ''}"
            print(f"{images_drawn or 'shipped'}, {pace}: {result}", flush=True)


if __name__ == "__main__":
    main()
