"""What the uncertainty head costs beside the bare backbone, and what a lower precision saves.

python -m benchmarks.precision models/fp32 models/int8

Every graph runs on one thread. They take turns, and are timed by the CPU time of that thread.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnx

from demur.bundle.folder import read_bundle
from demur.inference.engine import Engine
from demur.tensors import Floats, Pixels
from demur.training.graph.editing import prune, replace


def bare(fused: bytes) -> bytes:
    """Up to the backbone's logits, or to its penultimate features under a new last layer."""
    model = onnx.load_from_string(fused)
    has_logits = any("logits" in node.output for node in model.graph.node)
    [joined] = (node for node in model.graph.node if "features" in node.output)
    output = onnx.helper.make_empty_tensor_value_info("logits" if has_logits else joined.input[0])
    replace(model.graph.output, [output])
    prune(model.graph)
    return bytes(model.SerializeToString())


def race(graphs: list[bytes], pixels: Pixels, rounds: int) -> Floats:
    """(rounds, graphs): seconds for the batch, in a new order each round."""
    engines = [Engine(graph, "cpu", len(pixels), threads=1) for graph in graphs]
    random, seconds = np.random.default_rng(0), np.empty((rounds + 2, len(graphs)), np.float32)
    for row in seconds:
        for column in random.permutation(len(engines)):
            started = time.thread_time()
            engines[column].run(pixels)
            row[column] = time.thread_time() - started
    return seconds[2:]  # The first runs allocate.


def quartiles(ratios: Floats) -> str:
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+", help="of one backbone, the fp32 one first")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    bundles = [read_bundle(folder) for folder in arguments.bundles]
    probes = bundles[0].probes.pixels
    pixels = probes[np.arange(arguments.batch) % len(probes)]
    graphs = [graph for bundle in bundles for graph in (bare(bundle.graph), bundle.graph)]
    seconds = race(graphs, pixels, arguments.rounds).T / len(pixels)

    print("Precision | Bare | Fused | Fused over bare | Speed-up, fused (median and quartiles)")
    for bundle, alone, fused in zip(bundles, seconds[::2], seconds[1::2], strict=True):
        times = [f"{1000 * np.median(each):.2f} ms" for each in (alone, fused)]
        ratios = quartiles(fused / alone), quartiles(seconds[1] / fused)
        print(bundle.manifest.precision, *times, *ratios, sep=" | ")


if __name__ == "__main__":
    main()
