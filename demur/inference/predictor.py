"""A bundle on a device: from pixels to decisions, for the service and for reports alike."""

import hashlib
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from demur.bundle.folder import Bundle
from demur.errors import BundleError, DeviceError, InferenceError, InputError
from demur.images.decoding import DecodeRule, ImageLike, is_encoded, pixels_of
from demur.inference.devices import DeviceChoice, available_cores, device_for
from demur.inference.engine import Engine
from demur.inference.explanation import Explainer
from demur.promises.definitions import DecisionRule, Reason
from demur.promises.rates import Promises, Rates
from demur.promises.risk_control import Certificate
from demur.tensors import OUTPUT_NAMES, Floats, Mask, Outputs, Pixels

TOLERANCE = 0.02
_FP32_PROBE_TOLERANCE = 0.002  # Real images move up to ten times as far as the probes.

_MAX_THREADS = 8  # Each may hold a whole photo.


@dataclass(frozen=True)
class Prediction:
    """All that is known about one image. Classes are given by index."""

    index: int
    confidence: float
    probabilities: Floats  # (K,)
    member_probabilities: Floats  # (M, K)
    member_weights: Floats  # (M,)
    prediction_set: list[int]
    total: float
    mean_entropy: float
    mean_kl: float
    variance: float
    ood_score: float
    ood_p_value: float
    reasons: list[Reason]

    @property
    def has_probabilities(self) -> bool:
        """With one class, they and their entropy mean nothing."""
        return len(self.probabilities) > 1

    @property
    def ood(self) -> bool:
        return "ood" in self.reasons

    @property
    def defer(self) -> bool:
        return bool(self.reasons)


class DecisionPolicy:
    """Turns the graph's numbers into flags, prediction sets and p-values."""

    def __init__(self, rule: DecisionRule, calibration_scores: Floats) -> None:
        self._rule = rule
        self._scores = np.sort(calibration_scores).astype(np.float64)

    def decide(self, outputs: Outputs) -> list[Prediction]:
        reasons = self._rule.reasons(outputs.probabilities, outputs.ood_score)
        return [
            self._prediction(outputs, row, kept, [name for name in reasons if reasons[name][row]])
            for row, kept in enumerate(self._rule.prediction_sets(outputs.probabilities))
        ]

    def _prediction(
        self, outputs: Outputs, row: int, kept: Mask, reasons: list[Reason]
    ) -> Prediction:
        probabilities = outputs.probabilities[row]
        index = int(probabilities.argmax())
        confidence = float(probabilities[index])
        score = float(outputs.ood_score[row])
        return Prediction(
            index=index,
            confidence=confidence,
            probabilities=probabilities,
            member_probabilities=outputs.member_probabilities[row],
            member_weights=outputs.member_weights[row],
            prediction_set=sorted(kept.nonzero()[0].tolist(), key=lambda i: -probabilities[i]),
            total=float(outputs.total[row]),
            mean_entropy=float(outputs.mean_entropy[row]),
            mean_kl=float(outputs.mean_kl[row]),
            variance=float(outputs.variance[row]),
            ood_score=score,
            ood_p_value=self._p_value(score),
            reasons=reasons,
        )

    def _p_value(self, score: float) -> float:
        n = len(self._scores)
        at_least_as_foreign = n - int(self._scores.searchsorted(score, side="left"))
        return (1 + at_least_as_foreign) / (n + 1)


class Predictor:
    """A bundle on a device, checked and warm, with the thresholds for `rates` in force."""

    def __init__(
        self,
        bundle: Bundle,
        rates: Rates | None = None,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        always_pad: bool = False,
        parallel_batches: int = 1,
    ) -> None:
        """On a CPU, `parallel_batches` callers of `predict_single_threaded` can run at once."""
        self.manifest, self.probes = bundle.manifest, bundle.probes
        if (scored := self.probes.probabilities.shape[1]) != len(self.manifest.classes):
            raise BundleError(
                f"The manifest does not describe its graph: it names {len(self.manifest.classes)} "
                f"classes, and the graph has {scored}."
            )
        self.certificate = Certificate(bundle.calibration, self.manifest, rates)
        self.promises, self.rule = self.certificate.promises, self.certificate.rule
        self.familiar = self.manifest.familiar(bundle.calibration.rows)
        self.policy = DecisionPolicy(self.rule, self.familiar.ood_score)
        graph = _graph_digest(bundle)
        self.id = f"{self.manifest.name}@{_fingerprint(graph.copy(), self.promises)}"
        self.bundle_id = bundle_id(bundle, graph)
        # A capture that names no bundle is stored under its model's id.
        self.names_in_store = self.bundle_id, self.id
        max_batch, precision = self.manifest.max_batch, self.manifest.precision
        device = device_for(device, precision)
        spin = parallel_batches > 1  # This session is then used only while the cores are idle.
        engine = partial(
            Engine, bundle.split or bundle.graph, light_head=not self.manifest.inspects
        )
        self._engine = engine(device, max_batch, threads, always_pad, precision, spin)
        self.device = self._engine.device
        self.parallel_batches = parallel_batches if self.device == "cpu" else 1
        self._single_threaded = self._engine
        if self.parallel_batches > 1:
            # A session's threads are fixed, so this holds the weights again.
            self._single_threaded = engine("cpu", max_batch, threads=1)
        # Beside other batches, an explanation takes one core and leaves them the rest.
        if bundle.split and self.device == "cpu":
            self.explainer = Explainer(
                replace(bundle, split=None), self.promises, self._single_threaded
            )
        else:
            self.explainer = Explainer(
                bundle, self.promises, 1 if parallel_batches > 1 else threads
            )
        self._check_graph()
        self.plans = self._engine.warm_up()
        # Each fixed size is a session of its own, with its own choice of kernels.
        for size in sorted({len(self.probes.pixels), *self.plans}):
            self._check_probes(size)

    def predict(self, pixels: Pixels) -> list[Prediction]:
        """(N, height, width, channels) → N predictions."""
        return self.policy.decide(self.run(pixels))

    def predict_single_threaded(self, pixels: Pixels) -> list[Prediction]:
        return self.policy.decide(_finite_outputs(self._single_threaded, pixels))

    def run(self, pixels: Pixels) -> Outputs:
        return _finite_outputs(self._engine, pixels)

    def _check_graph(self) -> None:
        """Refuse a graph that does not fit its manifest."""
        manifest, probes = self.manifest, self.probes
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
        probes = self.probes
        rows = np.arange(size) % len(probes.pixels)
        outputs = self.run(probes.pixels[rows])
        gap = distance(outputs, probes.probabilities[rows], probes.ood_score[rows])
        limit = _FP32_PROBE_TOLERANCE if self.manifest.precision == "fp32" else TOLERANCE
        if gap > limit and self.manifest.precision == "int8" and self.device == "cpu":
            raise DeviceError(
                f"This CPU's int8 arithmetic differs from that of the fit: the outputs are "
                f"{gap:.4f} away (the limit is {limit}). Fit on a CPU like this one, or in fp32."
            )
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
    if not np.isfinite(np.concatenate(list(vars(outputs).values()), axis=None)).all():
        raise InferenceError("The model's output for this image is not a finite number.")
    return outputs


def bundle_id(bundle: Bundle, graph: "hashlib._Hash | None" = None) -> str:
    """The same under any name and any rates. `graph` spares hashing that again."""
    digest = graph or _graph_digest(bundle)
    digest.update(bundle.manifest.familiar(bundle.calibration.rows).ood_score.tobytes())
    return digest.hexdigest()[:16]


def _graph_digest(bundle: Bundle) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for piece in bundle.graph_pieces():
        digest.update(piece)
    return digest


def _fingerprint(digest: "hashlib._Hash", promises: Promises) -> str:
    digest.update(repr([(name, label, p.threshold) for name, label, p in promises.each()]).encode())
    digest.update("\0".join(promises.accept_only).encode())
    return digest.hexdigest()[:8]


Outcome = Prediction | InputError | InferenceError


def predict_each(
    predictor: Predictor, images: Iterable[ImageLike | InputError]
) -> Generator[Outcome, None, None]:
    """A bad image gets its error in its place, and an error that is given keeps its place."""
    rule, size = predictor.manifest.decode, predictor.manifest.max_batch
    pool = ThreadPoolExecutor(min(available_cores(), _MAX_THREADS), "demur-decode")

    def start(image: ImageLike | InputError) -> Future[Pixels | InputError] | Pixels | InputError:
        """What can change is read at once: a camera or a reader may reuse it for the next image."""
        if isinstance(image, bytearray | memoryview):
            image = bytes(image)
        return pool.submit(_decode, image, rule) if is_encoded(image) else _decode(image, rule)

    started = map(start, images)
    try:
        while batch := list(islice(started, size)):
            decoded = [each.result() if isinstance(each, Future) else each for each in batch]
            good = _predict(predictor, [each for each in decoded if isinstance(each, np.ndarray)])
            yield from (each if isinstance(each, InputError) else next(good) for each in decoded)
    finally:
        pool.shutdown(cancel_futures=True)


def _decode(image: ImageLike | InputError, rule: DecodeRule) -> Pixels | InputError:
    if isinstance(image, InputError):
        return image
    try:
        return pixels_of(image, rule)
    except InputError as error:
        return InputError(error.code, str(error))  # Its traceback would keep the file in memory.


def _predict(predictor: Predictor, images: list[Pixels]) -> Iterator[Prediction | InferenceError]:
    """When the model fails on a batch, it is asked again, so that the culprit fails alone."""
    try:
        yield from predictor.predict(np.stack(images))
    except InferenceError as error:
        if len(images) == 1:
            yield InferenceError(str(error))
        else:
            yield from (next(_predict(predictor, [image])) for image in images)
