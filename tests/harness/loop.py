"""The loop of fit, audit and update on a simulated model, whose true rates are known.

Only the model is simulated. Which images certify, the search for a change, the thresholds and the
refusals are Demur's own, in the order in which `demur update` calls them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from demur.errors import PromiseError
from demur.promises.change import last_change
from demur.promises.evidence import (
    FOREIGN,
    SKIPPED,
    UNLABELLED,
    Calibration,
    History,
    Origin,
    Rows,
    ThresholdGrid,
    history,
)
from demur.promises.renewal import Renewal, choose_rows
from demur.promises.risk_control import Certificate
from demur.promises.terms import Terms
from demur.tensors import Floats, Outputs

CLASSES = ["a", "b", "c", "new"]
NEW = 3
SEPARATION = 2.3  # Of a class's logit from the others, in deviations: about 90% are right.
FIT_IMAGES = 800
TRUE_IMAGES = 100_000


class Traffic(NamedTuple):
    camera: float = 0  # At 1, the OOD score is up by two deviations and a third are wrong.
    relabelled: float = 0  # The share whose true class is another, though they look as before.
    foreign: float = 0
    new_class: float = 0
    skips: bool = False  # Reviewers skip half of the images that the model gets wrong.


@dataclass(frozen=True)
class Images(History):
    looks: Floats  # (n, classes + 1): noise for each logit, and for the OOD score.
    shown: Floats  # The class that it looks like.
    camera: Floats


def draw(traffic: list[Traffic], start: int, random: np.random.Generator) -> Images:
    """One image from each `traffic`. Those from a `start` after 0 are audit images."""
    camera, relabelled, foreign, new_class, skips = np.array(traffic, float).T
    n, chance = len(traffic), random.random((3, len(traffic)))
    shown = np.where(chance[0] < new_class, NEW, random.integers(NEW, size=n))
    shown[chance[0] > 1 - foreign] = FOREIGN
    label = np.where((chance[1] < relabelled) & (shown >= 0), (shown + 1) % NEW, shown)
    looks = random.normal(size=(len(CLASSES) + 1, n)).T  # By columns, which is faster.
    misleading = (looks[:, :NEW] + SEPARATION * np.eye(4, NEW)[shown]).argmax(axis=1) != label
    label[misleading & (chance[2] < skips / 2)] = SKIPPED
    known = history(label, Origin.AUDIT, start + np.arange(n)) if start else history(label)
    return Images(**vars(known), looks=looks, shown=shown, camera=camera)


class Model(NamedTuple):
    """A hundred images teach it half of what a camera changes, and one a new class."""

    adapted: float
    classes: int

    @classmethod
    def fit(cls, images: Images) -> "Model":
        shifted = images.camera.sum()
        return cls(0.7 * shifted / (shifted + 40), NEW + (NEW in images.label))

    def score(self, images: Images) -> Rows:
        unknown = (images.shown < 0) | (images.shown >= self.classes)
        strange = images.camera * (1 - self.adapted)
        signal = np.where(unknown, 0, SEPARATION - 1.5 * strange - 0.6 * (images.shown == NEW))
        logits = (signal * (images.shown == np.arange(4)[:, None]) + images.looks.T[:-1]).T
        ood_score = np.exp((images.looks[:, -1] + 2 * strange + 1.5 * unknown) / 2)
        unused = dict.fromkeys(Outputs.__annotations__, ood_score)
        probabilities = softmax(SEPARATION * logits[:, : self.classes], axis=1)
        label = np.where(images.label >= self.classes, FOREIGN, images.label)
        outputs = Outputs(**unused | {"probabilities": probabilities})
        return Rows.of(outputs, History(label, images.origin, images.time, images.seen))


class Plant:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.images = draw([Traffic()] * FIT_IMAGES, 0, self.random)
        self.model, self.learnt = Model.fit(self.images), len(self.images)
        rows, terms = (
            self.model.score(self.images),
            Terms(classes=CLASSES[:NEW], method="cross-fit"),
        )
        self.certificate = Certificate(Calibration(rows, ThresholdGrid.expected_of(rows)), terms)

    def audit(self, traffic: list[Traffic]) -> None:
        self.images += draw(traffic, len(self.images), self.random)

    def update(self, renewal: Renewal) -> bool:
        """False if it is refused, and the old bundle stays."""
        old, rescored = self.certificate, self.model.score(self.images[self.learnt :])
        served = replace(rescored, label=np.full(len(rescored), UNLABELLED))
        since = last_change(rescored, old, last_change(served, old, old.terms.since))
        model = Model.fit(self.images)
        changes = {"classes": CLASSES[: model.classes], "since": since}
        terms = renewal.terms(old.terms, old).model_copy(update=changes)
        scored = model.score(self.images)[self.random.permutation(len(self.images))]
        rows, terms = choose_rows(scored, scored, terms, renewal.certify_on)
        try:
            calibration = Calibration(rows, ThresholdGrid.expected_of(rows))
            self.certificate = renewal.certify(calibration, terms, old)
        except PromiseError:
            return False
        self.model, self.learnt = model, len(self.images)
        return True


@cache
def _world(traffic: Traffic) -> Images:
    return draw([traffic._replace(skips=False)] * TRUE_IMAGES, 0, np.random.default_rng(2**31))


Scenario = list[list[Traffic]]  # The audit before each update. Its last traffic then goes on.


def sudden(labels: int, traffic: Traffic, before: int = 2000) -> Scenario:
    return [[Traffic()] * before + [traffic] * labels]


def drift(size: float, labels: int = 2000) -> Scenario:
    return [[Traffic(camera=size * (i + 1) / labels) for i in range(labels)]]


SCENARIOS: dict[str, Scenario] = {
    "No change": sudden(500, Traffic(), before=0),
    "A good record, then another camera": sudden(100, Traffic(camera=1)),
    "A slow drift": drift(1),
    "A tenth of the traffic is foreign": sudden(500, Traffic(foreign=0.1), before=0),
    "A new class": sudden(300, Traffic(new_class=0.2), before=1000),
    "Ten updates, another camera at the fourth": [
        [Traffic(camera=n >= 3)] * 200 for n in range(10)
    ],
    "Reviewers skip the hard ones": sudden(1500, Traffic(skips=True), before=0),
}


class Result(NamedTuple):
    written: bool
    false_error: bool = False
    false_flags: bool = False
    coverage: float = np.nan
    deferred: float = np.nan
    limit: float = np.nan
    rows: float = np.nan


def run(scenario: Scenario, seed: int, **flags: str) -> Iterator[Result]:
    """One result for each update."""
    plant, renewal = Plant(seed), Renewal.model_validate(flags)
    for audit in scenario:
        plant.audit(audit)
        if not plant.update(renewal):
            yield Result(written=False)
            continue
        outcomes = plant.certificate.rule.outcomes(plant.model.score(_world(audit[-1])))
        errors, flagged, misses = (
            outcomes.failures(name).counted for name in ("max_error", "ood_rate", "coverage")
        )
        promises = plant.certificate.promises
        assert promises.max_error
        yield Result(
            True,
            promises.max_error.certified and errors.sum() > promises.max_error.rate * len(errors),
            promises.ood_rate.certified and flagged.mean() > promises.ood_rate.rate,
            1 - misses.mean(),
            outcomes.deferred.mean(),
            promises.max_error.rate,
            len(plant.certificate.calibration.rows),
        )
