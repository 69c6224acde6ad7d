"""The one door for decisions: reports and the service both ask a `Predictor`."""

import hashlib

import numpy as np

from service.core.arrays import Pixels
from service.core.bundle import Bundle
from service.core.certification import derive_promises
from service.core.decisions import Policy, Prediction
from service.core.devices import DeviceChoice
from service.core.engine import Engine
from service.core.errors import BundleError, DeviceError, InferenceError
from service.core.outputs import OUTPUT_NAMES, Outputs
from service.core.promises import Promises
from service.core.rates import Rates

PROBE_TOLERANCE = 0.02


class Predictor:
    """A bundle on a device, checked and warm, with the thresholds for `rates` in force."""

    def __init__(
        self,
        bundle: Bundle,
        rates: Rates | None = None,
        device: DeviceChoice = "auto",
        threads: int | None = None,
    ) -> None:
        self.manifest = bundle.manifest
        self.calibration = bundle.calibration
        classes, stored = self.manifest.classes, self.manifest.rates
        self.promises = derive_promises(self.calibration, rates or Rates(), classes, stored)
        self.policy = Policy(self.promises, self.calibration.rows.ood_score, classes)
        self.id = f"{self.manifest.name}@{_fingerprint(bundle.graph, self.promises)}"
        self._engine = Engine(bundle.graph, device, self.manifest.max_batch, threads)
        self.device = self._engine.device
        self._check_probes()
        self._engine.warm_up(self.manifest.decode.shape)

    def predict(self, pixels: Pixels) -> list[Prediction]:
        """(N, height, width, channels) → N predictions."""
        outputs = self.run(pixels)
        return [self.policy.decide(outputs, row) for row in range(len(pixels))]

    def run(self, pixels: Pixels) -> Outputs:
        values = self._engine.run(pixels)
        outputs = Outputs(**{name: values[name] for name in OUTPUT_NAMES})
        if not outputs.finite().all():
            raise InferenceError("The model's output for this image is not a finite number.")
        return outputs

    def _check_probes(self) -> None:
        """Refuse a graph that does not fit its manifest, or a device that moves its outputs."""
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
        gap = max(
            np.abs(outputs.probabilities - probes.probabilities).max(),
            (np.abs(outputs.ood_score - probes.ood_score) / (1 + probes.ood_score)).max(),
        )
        if gap > PROBE_TOLERANCE:
            raise DeviceError(
                f"On {self.device}, the model's outputs are {gap:.3f} away from those that its "
                f"thresholds were set on (the limit is {PROBE_TOLERANCE}). Use another --device, "
                "or fit on this one."
            )


def _fingerprint(graph: bytes, promises: Promises) -> str:
    digest = hashlib.sha256(graph)
    digest.update(repr([(name, label, p.threshold) for name, label, p in promises.each()]).encode())
    return digest.hexdigest()[:8]
