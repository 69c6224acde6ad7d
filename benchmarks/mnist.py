"""Measures an MNIST bundle through HTTP: quality, promises, foreign images, start-up, memory."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.scoring import print_figures, score, share
from demur.tensors import Pixels
from tests.harness.server import png, serve


def synthetic_images() -> dict[str, Pixels]:
    random, shape = np.random.default_rng(0), (1000, 28, 28)
    return {
        "blanks of every grey": np.arange(256, dtype=np.uint8).repeat(784).reshape(256, 28, 28),
        "uniform noise": random.integers(0, 256, shape, np.uint8),
        "Gaussian noise": random.normal(128, 64, shape).clip(0, 255).astype(np.uint8),
        "dark Gaussian noise": random.normal(33, 78, shape).clip(0, 255).astype(np.uint8),
        "black-and-white noise": (random.integers(0, 2, shape) * 255).astype(np.uint8),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="a .npz with x_test and y_test")
    parser.add_argument("fashion", type=Path, help="a .npz with Fashion-MNIST's x_test")
    parser.add_argument("--model", type=Path, default=Path("models/mnist"))
    arguments = parser.parse_args()
    mnist = np.load(arguments.mnist)
    foreign = {"Fashion-MNIST": np.load(arguments.fashion)["x_test"], **synthetic_images()}

    with serve(arguments.model) as server:
        answers = server.answers([png(image) for image in mnist["x_test"]])
        figures = score(answers, mnist["y_test"].astype(str), server.client.get("/model").json())
        for name, images in foreign.items():
            flagged = share(server.answers([png(image) for image in images]), "ood")
            figures[f"flagged: {name}"] = f"{flagged:.2%} of {len(images):,}"
        memory = max(process.memory_info().rss for process in server.processes())
        figures["ready after"] = f"{server.seconds_to_ready:.2f} s"
        figures["worker's memory after all this"] = f"{memory / 1e6:.0f} MB"
    print_figures(figures)


if __name__ == "__main__":
    main()
