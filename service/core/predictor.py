"""The one door for decisions: reports and the service both ask a `Predictor`."""

import hashlib

import numpy as np

from service.core.arrays import Floats, Pixels
from service.core.bundle import Bundle
from service.core.certification import derive_promises
from service.core.decisions import Policy, Prediction
from service.core.devices import DeviceChoice, suited
from service.core.engine import Engine
from service.core.errors import BundleError, DeviceError, InferenceError
from service.core.outputs import OUTPUT_NAMES, Outputs
from service.core.promises import Promises
from service.core.rates import Rates

TOLERANCE = 0.02
_FP32_PROBE_TOLERANCE = 0.002  # Real images move up to ten times as far as the probes.


class Predictor:
    """A bundle on a device, checked and warm, with the thresholds for `rates` in force."""

    def __init__(
        self,
        bundle: Bundle,
        rates: Rates | None = None,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        always_pad: bool = False,
        lanes: int = 1,
    ) -> None:
        """On a CPU, so many callers of `predict_in_lane` can run abreast, on one thread each."""
        self.manifest = bundle.manifest
        self.calibration = bundle.calibration
        classes, stored = self.manifest.classes, self.manifest.rates
        self.promises = derive_promises(self.calibration, rates or Rates(), classes, stored)
        self.policy = Policy(self.promises, self.calibration.rows.ood_score, classes)
        self.id = f"{self.manifest.name}@{_fingerprint(bundle.graph, self.promises)}"
        device = suited(device, self.manifest.precision)
        self._engine = Engine(bundle.graph, device, self.manifest.max_batch, threads, always_pad)
        self.device = self._engine.device
        self.lanes = lanes if self.device == "cpu" else 1
        self._lane = self._engine
        if self.lanes > 1:  # A session's threads are fixed, so this holds the weights again.
            self._lane = Engine(bundle.graph, "cpu", self.manifest.max_batch, threads=1)
        self._check_graph()
        self.plans = self._engine.warm_up()
        # Each fixed size is a session of its own, with its own choice of kernels.
        for size in sorted({len(self.calibration.probes.pixels), *self.plans}):
            self._check_probes(size)

    def predict(self, pixels: Pixels) -> list[Prediction]:
        """(N, height, width, channels) → N predictions."""
        return self._decide(self.run(pixels))

    def predict_in_lane(self, pixels: Pixels) -> list[Prediction]:
        return self._decide(_finite_outputs(self._lane, pixels))

    def run(self, pixels: Pixels) -> Outputs:
        return _finite_outputs(self._engine, pixels)

    def _decide(self, outputs: Outputs) -> list[Prediction]:
        return [self.policy.decide(outputs, row) for row in range(len(outputs.total))]

    def _check_graph(self) -> None:
        """Refuse a graph that does not fit its manifest."""
        manifest, probes = self.manifest, self.calibration.probes
        if missing := set(OUTPUT_NAMES) - set(self._engine.output_names):
            raise BundleError(f"The bundle's graph lacks the outputs {sorted(missing)}.")
        outputs = self.run(probes.pixels)
        actual = (probes.pixels.shape[1:], outputs.member_probabilities.shape[1:])
        declared = (manifest.decode.shape, (len(manifest.members), len(manifest.classes)))
        if actual != declared:
            raise BundleError(
                f"The manifest does not describe its graph: it gives the input and (members, "
                f"classes) as {declared}, and the graph has {actual}."
            )

    def _check_probes(self, size: int) -> None:
        """Refuse a device that moves the outputs, in a batch of this size."""
        probes = self.calibration.probes
        rows = np.arange(size) % len(probes.pixels)
        outputs = self.run(probes.pixels[rows])
        gap = distance(outputs, probes.probabilities[rows], probes.ood_score[rows])
        limit = _FP32_PROBE_TOLERANCE if self.manifest.precision == "fp32" else TOLERANCE
        if gap > limit:
            raise DeviceError(
                f"On {self.device}, the model's outputs are {gap:.4f} away from those that its "
                f"thresholds were set on (the limit is {limit}). Use another --device, "
                "or fit on this one."
            )


def distance(outputs: Outputs, probabilities: Floats, ood_score: Floats) -> float:
    """The largest change in a probability or, in relative terms, in an OOD score."""
    relative = np.abs(outputs.ood_score - ood_score) / (1 + ood_score)
    return float(max(np.abs(outputs.probabilities - probabilities).max(), relative.max()))


def _finite_outputs(engine: Engine, pixels: Pixels) -> Outputs:
    values = engine.run(pixels)
    outputs = Outputs(**{name: values[name] for name in OUTPUT_NAMES})
    if not outputs.finite().all():
        raise InferenceError("The model's output for this image is not a finite number.")
    return outputs


def _fingerprint(graph: bytes, promises: Promises) -> str:
    digest = hashlib.sha256(graph)
    digest.update(repr([(name, label, p.threshold) for name, label, p in promises.each()]).encode())
    return digest.hexdigest()[:8]
