"""Reproduces the thesis on each data set that is given, and prints Markdown tables.

Backbones and features are cached, so a run that was interrupted goes on where it stopped.
"""

import argparse
from pathlib import Path

from benchmarks.thesis.experiments import on_cifar, on_mnist
from benchmarks.thesis.trial import load

EXPERIMENTS = ["MNIST", "CIFAR-10", "CIFAR-100"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.thesis", description=__doc__)
    for name in ("mnist", "fashion-mnist", "cifar10", "cifar100"):
        parser.add_argument(f"--{name}", metavar="DATA", help="as `demur fit --data` takes it")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--backbone", default="wrn-16-2", help="for CIFAR")
    parser.add_argument("--epochs", type=int, default=14, help="of that backbone")
    parser.add_argument("--corrupted-images", type=int, default=400, help="a kind and severity")
    parser.add_argument("--figure", type=Path, default=Path("docs/rotation.png"))
    arguments = parser.parse_args()
    sources = {
        "MNIST": arguments.mnist,
        "Fashion-MNIST": arguments.fashion_mnist,
        "CIFAR-10": arguments.cifar10,
        "CIFAR-100": arguments.cifar100,
    }
    data = {name: load(source) for name, source in sources.items() if source}
    if undivided := [name for name, dataset in data.items() if not dataset.test]:
        parser.error(f"{undivided[0]} has no test part")
    if not (chosen := [name for name in arguments.only if name in data]):
        parser.error("give at least one of --mnist, --cifar10 and --cifar100")
    for name in chosen:
        foreign = {other: dataset.test for other, dataset in data.items() if other != name}
        print(f"\n## {name}\n")
        if name == "MNIST":
            on_mnist(data[name], foreign, arguments.figure)
        else:
            count = arguments.corrupted_images
            on_cifar(data[name], foreign, arguments.backbone, arguments.epochs, count)


if __name__ == "__main__":
    main()
