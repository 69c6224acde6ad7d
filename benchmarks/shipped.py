"""Refits the shipped bundles. To keep the wheel small, each stores about 10,000 images' features.

CIFAR-10's backbone takes hours to train, and is kept. It was trained on the training part, so its
thresholds are set on half of the test part.
"""

import argparse

from demur.cli import main as demur
from demur.training.module import stored_features

MNIST = "--backbone lenet5 --ood-rate 0.01 --out models/mnist"
CIFAR10 = (
    "--backbone wrn-16-2 --weights models/cifar10/backbone.safetensors --out models/cifar10 "
    "--mean 0.492 0.4825 0.4464 --std 0.2477 0.2441 0.2621"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="mnist.npz")
    parser.add_argument("cifar10", help="class folders under train and test")
    arguments = parser.parse_args()
    for data, flags, values in ((arguments.mnist, MNIST, 1.5e6), (arguments.cifar10, CIFAR10, 2e6)):
        stored_features.MAX_VALUES = int(values)
        demur(["fit", "--data", data, *flags.split()])


if __name__ == "__main__":
    main()
