"""Fits CIFAR-10's cats and dogs at 95:5, and counts the dogs that get through as cats."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.scoring import Answers, print_figures, share
from demur.cli import main as demur
from tests.harness.server import serve

TRAINING_IMAGES = {"cat": 5000, "dog": 263}
LIMITS = [[], ["--max-miss", "dog=0.1"], ["--max-miss", "dog=0.01"]]


def figures(cats: Answers, dogs: Answers) -> dict[str, str]:
    def missed(answers: Answers, truth: str) -> float:
        return float(np.mean([not a["defer"] and a["label"] != truth for a in answers]))

    deferred = 0.95 * share(cats, "defer") + 0.05 * share(dogs, "defer")
    wrong = 0.95 * missed(cats, "cat") + 0.05 * missed(dogs, "dog")
    return {
        "dogs labelled as dogs": f"{np.mean([answer['label'] == 'dog' for answer in dogs]):.1%}",
        "dogs accepted as cats": f"{missed(dogs, 'dog'):.1%} of {len(dogs):,}",
        "deferred, at 95:5": f"{deferred:.1%}",
        "wrong if not deferred, at 95:5": f"{wrong / (1 - deferred):.2%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="class folders under train and test")
    cifar = parser.parse_args().cifar10
    held_out = [
        [path.read_bytes() for path in sorted((cifar / "test" / name).iterdir())]
        for name in TRAINING_IMAGES
    ]
    with TemporaryDirectory() as folder:
        data, bundle = Path(folder, "pets"), Path(folder, "bundle")
        for name, count in TRAINING_IMAGES.items():
            (data / name).mkdir(parents=True)
            files = sorted((cifar / "train" / name).iterdir())
            for position in np.random.default_rng(0).permutation(len(files))[:count]:
                shutil.copy(files[position], data / name)
        backbone = ["--backbone", "timm:resnet18.a1_in1k", "--size", "112"]
        demur(["fit", "--data", str(data), "--out", str(bundle), *backbone])
        for limit in LIMITS:
            print(f"\nThrough HTTP, with {' '.join(limit) or 'no limit'}")
            try:
                with serve(bundle, *limit) as server:
                    print_figures(figures(*map(server.answers, held_out)))
            except RuntimeError as refusal:
                print(refusal)


if __name__ == "__main__":
    main()
