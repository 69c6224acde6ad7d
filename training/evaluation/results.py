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
    backbone: Estimate = Field(description="The metric for the bare backbone.")
    scaled: Estimate = Field(description="The metric for the backbone with temperature scaling.")
    demur: Estimate = Field(description="The metric for the bundle as it is served.")
    difference: Difference = Field(description="Against temperature scaling.")

    def __getitem__(self, model: Model) -> Estimate:
        return {"backbone": self.backbone, "scaled": self.scaled, "demur": self.demur}[model]


Quality = dict[Metric, Comparison]
Figures = dict[Model, dict[Metric, float]]


class Images(Result):
    data: str = Field(description="The name of the data set that the images came from.")
    count: int = Field(
        description="How many images were scored. A classifier's report counts foreign and "
        "altered images apart."
    )
    out_of_fold: bool = Field(
        False, description="They are the calibration images, so test nothing."
    )
    explanation: list[str] = Field(description="Which images were scored, and why.")
    doubts: list[str] = Field(description="Why the figures may mislead.")


class Bin(Result):
    confidence: float = Field(
        description="The mean confidence of the images in this bin, from 0 to 1."
    )
    accuracy: Share = Field(
        description="The share of them whose most probable class is the true one."
    )


class Deferral(Result):
    deferred: Share = Field(
        description="The share of the images that Demur defers, for any reason."
    )
    error: dict[Model, Share | None] = Field(
        description="Among the accepted. The baselines defer as many, the least confident first."
    )
    coverages: list[float] = Field(
        description="The x-axis of the risk–coverage curve: up to 200 shares of the images, "
        "rising to 1, that are accepted with the most confident first."
    )
    risks: dict[Model, list[float]] = Field(description="The error at each of `coverages`.")


class OtherRate(Result):
    """What another rate would do to the calibration images. Null if it is refused."""

    name: str = Field(
        description="The limit that is varied: `max_error`, `max_miss` or `max_escape`."
    )
    label: str | None = Field(
        description="The class that the limit is about. Null for `max_error`."
    )
    rate: float = Field(description="The limit that is tried, as a share from 0 to 1.")
    deferred: Share | None = Field(
        None,
        description="The share of the calibration images that would be deferred. Null if they "
        "cannot certify this rate.",
    )
    wrong: Share | None = Field(None, description="Among the accepted.")


class LeftOutClass(Result):
    name: str = Field(
        description="The class that was left out, so that its images stand in for foreign ones."
    )
    auroc: float = Field(
        description="How well the OOD score then tells its images from those of the other "
        "classes: 0.5 is chance, and 1 is perfect."
    )
    flagged: Share = Field(
        description="The share of its images that are then flagged as foreign, at the fit's "
        "`--ood-rate` or else 0.05."
    )


class LabelError(Result):
    name: str = Field(description="The image's folder and file, or its place in an array.")
    label: str = Field(description="The class that the data gives it, which may be wrong.")
    predicted: str = Field(
        description="The class that a model which was not trained on the image gives it."
    )
    confidence: float = Field(
        description="The probability of `predicted`. It is above 0.5, and over five times that of "
        "`label`."
    )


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

    name: str = Field(description="The name of the class.")
    images: int = Field(description="How many of the scored images are of this class.")
    accuracy: dict[Model, float] = Field(
        description="For each model, the share of those images that it labels rightly, deferred "
        "or not, from 0 to 1."
    )
    deferred: dict[Model, float] = Field(
        description="For each model, the share of those images that it defers, from 0 to 1."
    )
    coverage: dict[Model, float] = Field(
        description="For each model, the share of those images whose prediction set holds this "
        "class, from 0 to 1."
    )


class Histogram(Result):
    """Shares of each set. The outer bins also hold what lies beyond them."""

    edges: list[float] = Field(
        description="The edges of the bins, rising, in the score's own unit. There is one more "
        "edge than there are bins."
    )
    scale: Scale = Field(description="On which the bins are equally wide.")
    familiar: list[float] = Field(
        description="For each bin, the share of the familiar images, or of the good parts, that "
        "score in it. They sum to 1."
    )
    foreign: list[float] = Field(
        description="For each bin, the share of the foreign images, or of the defects, that score "
        "in it. They sum to 1."
    )


class Detector(Result):
    auroc: Estimate = Field(
        description="The area under the ROC curve: the chance that a foreign image scores higher "
        "than a familiar one. 0.5 is guessing, and 1 is perfect."
    )
    aupr: Estimate = Field(
        description="The average precision with the foreign images as positives, from 0 to 1. "
        "Higher is better, and it depends on the sizes of the two sets."
    )
    fpr95: Estimate = Field(
        description="The share of familiar images that are flagged once 95% of the foreign ones "
        "are, from 0 to 1. Lower is better."
    )
    caught: float = Field(description="While it flags as many familiar images as Demur does.")
    histogram: Histogram = Field(
        description="How this detector's score is spread over the familiar and the foreign images."
    )


class ForeignResult(Result):
    name: str = Field(description="The name of this set of foreign images.")
    built_in: bool = Field(
        description="Demur generated the set itself, as it does `blank` and `noise`."
    )
    flagged: Share = Field(description="The share of the set that Demur flags as `ood`.")
    deferred: Share = Field(description="The share of the set that Demur defers, for any reason.")
    detectors: dict[str, Detector] = Field(description="By `MODEL.SCORE` or `component.NAME`.")
    rival: str = Field(description="The baselines' detector with the best AUROC on this set.")
    difference: dict[DetectionMetric, Difference] = Field(description="Against the rival.")


class Handling(Result):
    """The baselines flag by confidence, and as many of the unchanged images as Demur."""

    flagged: dict[Model, Share] = Field(
        description="For each model, the share of the images that it flags as foreign after this "
        "treatment."
    )
    accuracy: dict[Model, float] = Field(
        description="For each model, the share of the images that it labels rightly after this "
        "treatment, from 0 to 1."
    )


class Level(Result):
    """Means over some kinds and severities of corruption, each measured on its own."""

    figures: Figures = Field(
        description="For each model, the value of each metric of an evaluation's `quality`, "
        "without an interval."
    )
    flagged: float = Field(
        description="The share of the corrupted images that Demur flags as `ood`, from 0 to 1."
    )
    deferred: float = Field(
        description="The share of the corrupted images that Demur defers for any reason, from 0 "
        "to 1."
    )
    wrong_and_accepted: float = Field(description="As a share of all the images.")
    ece_floor: float = Field(
        description="About the `ece` that chance alone would give Demur on so many images if it "
        "were perfectly calibrated."
    )


class CorruptionGroup(Result):
    quality: Quality = Field(
        description="The metrics of an evaluation's `quality`, each averaged over this group's "
        "kinds and severities."
    )
    overall: Level = Field(description="The means over all of this group's kinds and severities.")
    by_severity: dict[int, Level] = Field(
        description="For each severity, from 1 (the mildest) to 5, the means over this group's "
        "kinds."
    )
    by_kind: dict[str, Level] = Field(
        description="For each kind, such as `gaussian_noise`, the means over its five severities."
    )


class Corruptions(Result):
    published: bool = Field(description="Generated ones are not comparable with published figures.")
    images: int = Field(description="For each kind and severity.")
    doubts: list[str] = Field(
        description="Why these figures may mislead. It is empty if no reason is known."
    )
    unseen: CorruptionGroup | None = Field(
        description="The results on the kinds of corruption that the fit never saw. Null if no "
        "such kind was scored."
    )
    fitted: CorruptionGroup | None = Field(description="The kinds that the fit saw.")
    cells: dict[str, dict[int, Level]] = Field(description="By kind and severity.")


class Example(Result):
    name: str = Field(description="The image's folder and file, or its place in an array.")
    label: str = Field(description="The class that the data gives it.")
    predicted: str = Field(description="The class that Demur finds most probable.")
    confidence: float = Field(description="The probability of `predicted`, from 0 to 1.")
    entropy: float = Field(
        description="The entropy of Demur's probabilities, in nats. Higher is more in doubt."
    )
    deferred: bool = Field(description="Demur sends this image to a person.")
    jpeg: bytes = Field(b"", exclude=True, repr=False)


class Examples(Result):
    most_doubted: list[Example] = Field(
        description="The images with the highest `entropy`, the highest first."
    )
    most_confidently_wrong: list[Example] = Field(
        description="The wrongly labelled images with the highest `confidence`, the highest "
        "first, deferred or not."
    )


class Evaluation(Result):
    format_version: int = Field(
        1, description="The version of this report's format, which is apart from the bundle's."
    )
    model: str = Field(description="The id of the model that was evaluated, as in its answers.")
    provenance: dict[str, JsonValue] = Field(
        description="How the bundle was made, copied from its manifest."
    )
    backbone_temperature: float = Field(
        description="The backbone's logits are divided by this to give the `scaled` baseline."
    )
    seed: int = Field(
        description="The random seed of the resamples, and of the corrupted and foreign images "
        "that are generated."
    )
    resamples: int = Field(
        description="How many bootstrap resamples give each metric its interval."
    )
    method: Method = Field(description="How the bundle's calibration images were held out.")
    images: Images = Field(description="Which labelled images the figures were measured on.")
    accept_only: list[str] = Field(
        description="If there are any, an answer of any other class is always deferred."
    )
    caveats: list[str] = Field(description="What weakens the promises.")
    promises: list[PromiseCheck] = Field(
        description="Each promise of the bundle, and how it stands on these images."
    )
    quality: Quality = Field(
        description="Each model's accuracy, negative log-likelihood in nats, Brier score divided "
        "by the number of classes, mean and largest calibration error, and area under the "
        "risk–coverage curve. Lower is better for all but `accuracy`."
    )
    ece_floor: float = Field(description="What perfect calibration would show on so many images.")
    reliability: dict[Model, list[Bin]] = Field(
        description="Each model's reliability diagram: 15 equally wide bins of confidence, the "
        "lowest first. Empty bins are left out."
    )
    deferral: Deferral = Field(
        description="How many images are deferred, and how often the accepted answers are wrong."
    )
    other_rates: list[OtherRate] = Field(
        description="What stricter and looser limits would defer. It is empty if the bundle can "
        "certify no limit on errors, as after a calibration without labels."
    )
    classes: list[ClassResult] = Field(description="Those that have images.")
    foreign: list[ForeignResult] = Field(
        description="How well each set of foreign images is detected: those that were given, and "
        "then the built-in ones."
    )
    handling: dict[Treatment, Handling] = Field(
        description="The results on some images as they are, saved as JPEG at quality 90, and "
        "enlarged to twice the size. It is empty if no image is new to the model."
    )
    corruptions: Corruptions | None = Field(
        description="The results on noisy, blurred and otherwise corrupted copies. Null if none "
        "were scored, as with `--corrupted-images 0` or when no image is new to the model."
    )
    examples: Examples | None = Field(
        description="The most doubted and the most confidently wrong images. Null unless "
        "`--examples` asks for some."
    )
    diagnosis: Diagnosis | None = Field(
        None,
        description="What the fit found out about its own data. Null except in the report of "
        "`demur fit`.",
    )

    def promise(self, name: str) -> PromiseCheck:
        return next(check for check in self.promises if check.name == name)


class OtherLimit(Result):
    """What another limit would do to an inspection's calibration images."""

    name: str = Field(description="The limit that is varied: `ood_rate` or `max_escape`.")
    label: str | None = Field(description="The good class, for `max_escape`. Null for `ood_rate`.")
    rate: float = Field(description="The limit that is tried, as a share from 0 to 1.")
    good_deferred: Share | None = Field(
        description="The share of the good parts that would go to a person. Null if the "
        "calibration images have none."
    )
    escaped: Share | None = Field(
        description="The share of the defects that would pass. Null if the calibration images "
        "have none."
    )


class Picture(Result):
    name: str = Field(description="The image's folder and file, or its place in an array.")
    label: str = Field(
        description="The class that the data gives it: the good class, or a kind of defect."
    )
    ood_score: float = Field(
        description="How unlike the good parts it is, as in an answer. Higher is more unusual."
    )
    regions: list[Region] = Field(
        description="Where it looks defective, the strongest first. It is empty for a part that "
        "passes."
    )
    jpeg: bytes = Field(b"", exclude=True, repr=False)


class InspectionEvaluation(Result):
    """A figure is null where there is no good part, or no defect, to measure it on."""

    format_version: int = Field(
        1, description="The version of this report's format, which is apart from the bundle's."
    )
    model: str = Field(description="The id of the model that was evaluated, as in its answers.")
    provenance: dict[str, JsonValue] = Field(
        description="How the bundle was made, copied from its manifest."
    )
    method: Method = Field(description="How the bundle's calibration images were held out.")
    good: str = Field(description="The good class.")
    images: Images = Field(description="Which good parts and defects the figures were measured on.")
    summary: list[str] = Field(
        description="In plain words, how many good parts go to a person, how many defects pass, "
        "and whether each is certified."
    )
    caveats: list[str] = Field(description="What weakens the promises.")
    promises: list[PromiseCheck] = Field(
        description="Each promise of the bundle, and how it stands on these images."
    )
    good_deferred: Share | None = Field(
        description="The share of the good parts that go to a person, for any reason. Null if "
        "there is no good part."
    )
    escaped: Share | None = Field(description="The defects that pass.")
    auroc: Estimate | None = Field(
        description="The chance that a defect has a higher `ood_score` than a good part: 0.5 is "
        "guessing, and 1 is perfect. Null unless there are both."
    )
    histogram: Histogram | None = Field(
        description="How `ood_score` is spread over the good parts (`familiar`) and the defects "
        "(`foreign`). Null unless there are both."
    )
    kinds: dict[str, Share] = Field(description="Of each kind of defect, those that pass.")
    other_limits: list[OtherLimit] = Field(
        description="What stricter and looser limits would do. Those that the calibration images "
        "cannot certify are left out."
    )
    examples: dict[str, list[Picture]] = Field(
        description="By title, some defects that pass, defects that are caught and good parts "
        "sent to a person, the highest `ood_score` first. It is empty without `--examples`, or "
        "`--thumbnails` in a fit."
    )
