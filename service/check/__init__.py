"""`demur check`: whether this machine's GPU runs a bundle rightly and fast."""

import sys
from collections.abc import Iterator, Sequence

from service.check.findings import Finding, agreement, alternation, cuda_graphs, placement
from service.check.images import trial_pixels
from service.check.options import CheckOptions
from service.check.speed import switching, throughput
from service.core.bundle import read_bundle
from service.core.devices import ort
from service.core.flags import run_command
from service.core.predictor import Predictor

SOME_FAILED = 3


def main(argv: Sequence[str] | None = None) -> None:
    run_command("demur check", CheckOptions, check, argv)


def check(options: CheckOptions) -> None:
    failed = False
    for finding in _findings(options):
        print(finding, flush=True)
        failed |= finding.verdict == "FAIL"
    if failed:
        sys.exit(SOME_FAILED)


def _findings(options: CheckOptions) -> Iterator[Finding]:
    bundle = read_bundle(options.model)
    pixels = trial_pixels(bundle, options.images)
    predictor = Predictor(bundle, device=options.device, always_pad=True)
    yield Finding(
        "Start",
        "ok",
        f"{predictor.id} on {predictor.device} with onnxruntime {ort.__version__}; "
        f"the probes agree in batches of {', '.join(map(str, predictor.plans))}",
    )
    yield placement(predictor)
    yield cuda_graphs(predictor)
    yield agreement(predictor, Predictor(bundle, device="cpu"), pixels)
    yield alternation(predictor, pixels)
    yield switching(predictor, pixels, options.seconds)
    yield throughput(predictor, bundle.graph, pixels, options.seconds)
