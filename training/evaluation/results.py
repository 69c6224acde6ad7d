"""What an evaluation found. Its JSON is this, field for field. Shares run from 0 to 1."""

from typing import Literal, get_args

from pydantic import Field, JsonValue

from demur.inference.regions import Region
from demur.promises.standing import Difference, Estimate, PromiseCheck, Result, Share
from demur.promises.terms import Method
from demur.training.evaluation.metrics import DetectionMetric, Metric

# The bare backbone, the backbone with temperature scaling, and the bundle as it is served.
Model = Literal["backbone", "scaled", "demur"]
Scale = Literal["linear", "log", "asinh"]
Treatment = Literal["unchanged", "jpeg", "enlarged"]

MODELS: tuple[Model, ...] = get_args(Model)
OURS = "demur.ood_score"
JPEG_QUALITY = 90


class Comparison(Result):
    backbone: Estimate
    scaled: Estimate
    demur: Estimate
    difference: Difference = Field(description="Against temperature scaling.")

    def __getitem__(self, model: Model) -> Estimate:
        return {"backbone": self.backbone, "scaled": self.scaled, "demur": self.demur}[model]


Quality = dict[Metric, Comparison]
Figures = dict[Model, dict[Metric, float]]


class Images(Result):
    data: str
    count: int
    out_of_fold: bool = Field(
        False, description="They are the calibration images, so test nothing."
    )
    explanation: list[str] = Field(description="Which images were scored, and why.")
    doubts: list[str] = Field(description="Why the figures may mislead.")


class Bin(Result):
    confidence: float
    accuracy: Share


class Deferral(Result):
    deferred: Share
    error: dict[Model, Share | None] = Field(
        description="Among the accepted. The baselines defer as many, the least confident first."
    )
    coverages: list[float]
    risks: dict[Model, list[float]] = Field(description="The error at each of `coverages`.")


class OtherRate(Result):
    """What another rate would do to the calibration images. Null if it is refused."""

    name: str
    label: str | None
    rate: float
    deferred: Share | None = None
    wrong: Share | None = Field(None, description="Among the accepted.")


class LeftOutClass(Result):
    name: str
    auroc: float
    flagged: Share


class LabelError(Result):
    name: str
    label: str
    predicted: str
    confidence: float


class Diagnosis(Result):
    """What a fit finds out about its own data."""

    unknown_classes: list[LeftOutClass] = Field(
        description="Each, when the others alone are known."
    )
    label_errors: list[LabelError] = Field(description="The likeliest first.")
    near_duplicates: list[tuple[str, str]] = Field(description="That count as two objects.")
    advice: list[str] = Field(description="What would defer fewer images.")


class ClassResult(Result):
    """The baselines get thresholds that match Demur's deferral and coverage over all classes."""

    name: str
    images: int
    accuracy: dict[Model, float]
    deferred: dict[Model, float]
    coverage: dict[Model, float]


class Histogram(Result):
    """Shares of each set. The outer bins also hold what lies beyond them."""

    edges: list[float]
    scale: Scale = Field(description="On which the bins are equally wide.")
    familiar: list[float]
    foreign: list[float]


class Detector(Result):
    auroc: Estimate
    aupr: Estimate
    fpr95: Estimate
    caught: float = Field(description="While it flags as many familiar images as Demur does.")
    histogram: Histogram


class ForeignResult(Result):
    name: str
    built_in: bool
    flagged: Share
    deferred: Share
    detectors: dict[str, Detector] = Field(description="By `MODEL.SCORE` or `component.NAME`.")
    rival: str = Field(description="The baselines' detector with the best AUROC on this set.")
    difference: dict[DetectionMetric, Difference] = Field(description="Against the rival.")


class Handling(Result):
    """The baselines flag by confidence, and as many of the unchanged images as Demur."""

    flagged: dict[Model, Share]
    accuracy: dict[Model, float]


class Level(Result):
    """Means over some kinds and severities of corruption, each measured on its own."""

    figures: Figures
    flagged: float
    deferred: float
    wrong_and_accepted: float = Field(description="As a share of all the images.")
    ece_floor: float


class CorruptionGroup(Result):
    quality: Quality
    overall: Level
    by_severity: dict[int, Level]
    by_kind: dict[str, Level]


class Corruptions(Result):
    published: bool = Field(description="Generated ones are not comparable with published figures.")
    images: int = Field(description="For each kind and severity.")
    doubts: list[str]
    unseen: CorruptionGroup | None
    fitted: CorruptionGroup | None = Field(description="The kinds that the fit saw.")
    cells: dict[str, dict[int, Level]] = Field(description="By kind and severity.")


class Example(Result):
    name: str
    label: str
    predicted: str
    confidence: float
    entropy: float
    deferred: bool
    jpeg: bytes = Field(b"", exclude=True, repr=False)


class Examples(Result):
    most_doubted: list[Example]
    most_confidently_wrong: list[Example]


class Evaluation(Result):
    format_version: int = 1
    model: str
    provenance: dict[str, JsonValue]
    backbone_temperature: float
    seed: int
    resamples: int
    method: Method
    images: Images
    accept_only: list[str]
    caveats: list[str] = Field(description="What weakens the promises.")
    promises: list[PromiseCheck]
    quality: Quality
    ece_floor: float = Field(description="What perfect calibration would show on so many images.")
    reliability: dict[Model, list[Bin]]
    deferral: Deferral
    other_rates: list[OtherRate]
    classes: list[ClassResult] = Field(description="Those that have images.")
    foreign: list[ForeignResult]
    handling: dict[Treatment, Handling]
    corruptions: Corruptions | None
    examples: Examples | None
    diagnosis: Diagnosis | None = None

    def promise(self, name: str) -> PromiseCheck:
        return next(check for check in self.promises if check.name == name)


class OtherLimit(Result):
    """What another limit would do to an inspection's calibration images."""

    name: str
    label: str | None
    rate: float
    good_deferred: Share | None
    escaped: Share | None


class Picture(Result):
    name: str
    label: str
    ood_score: float
    regions: list[Region]
    jpeg: bytes = Field(b"", exclude=True, repr=False)


class InspectionEvaluation(Result):
    """A figure is null where there is no good part, or no defect, to measure it on."""

    format_version: int = 1
    model: str
    provenance: dict[str, JsonValue]
    method: Method
    good: str = Field(description="The good class.")
    images: Images
    summary: list[str]
    caveats: list[str] = Field(description="What weakens the promises.")
    promises: list[PromiseCheck]
    good_deferred: Share | None
    escaped: Share | None = Field(description="The defects that pass.")
    auroc: Estimate | None
    histogram: Histogram | None
    kinds: dict[str, Share] = Field(description="Of each kind of defect, those that pass.")
    other_limits: list[OtherLimit]
    examples: dict[str, list[Picture]]
