"""The three models side by side on labelled images."""

from collections.abc import Mapping, Sequence

import numpy as np

from service.core.arrays import Floats, Mask
from training.evaluation.bootstrap import difference, estimate, resample
from training.evaluation.metrics import Grades, Metric, measure
from training.evaluation.ranking import matched_threshold
from training.evaluation.results import (
    MODELS,
    Bin,
    ClassResult,
    Comparison,
    Deferral,
    Model,
    Quality,
)
from training.evaluation.scores import Scores
from training.evaluation.shares import share_of

Draws = dict[tuple[Model, Metric], Floats]

_CURVE_POINTS = 200


def draw_metrics(scores: Scores, seed: int) -> Draws:
    def statistics(weights: Floats) -> Draws:
        return {
            (model, metric): values
            for model, grades in scores.grades.items()
            for metric, values in measure(grades, weights).items()
        }

    return resample(statistics, [len(scores)], seed)


def compare(draws: Draws, images: int) -> Quality:
    return {
        metric: Comparison(
            backbone=estimate(draws["backbone", metric]),
            scaled=estimate(draws["scaled", metric]),
            demur=estimate(ours),
            difference=difference(ours, draws["scaled", metric], metric == "accuracy", images),
        )
        for (model, metric), ours in draws.items()
        if model == "demur"
    }


def reliability(grades: Grades) -> list[Bin]:
    members = (grades.bins == number for number in np.unique(grades.bins))
    return [
        Bin(confidence=grades.confidence[each].mean(), accuracy=share_of(grades.right[each]))
        for each in members
    ]


def deferral(scores: Scores) -> Deferral:
    sizes = np.unique(np.ceil(np.linspace(0, len(scores), _CURVE_POINTS + 1)[1:])).astype(int)
    errors, risks = {}, {}
    for model, deferred in _deferred(scores).items():
        grades = scores.grades[model]
        errors[model] = None if deferred.all() else share_of(~grades.right[~deferred])
        wrong = np.cumsum(~grades.right[np.argsort(-grades.confidence, kind="stable")])
        risks[model] = (wrong[sizes - 1] / sizes).tolist()
    return Deferral(
        deferred=share_of(scores.outcomes.deferred),
        error=errors,
        coverages=(sizes / len(scores)).tolist(),
        risks=risks,
    )


def by_class(scores: Scores, classes: Sequence[str]) -> list[ClassResult]:
    labels = scores.outcomes.labels
    right = {model: grades.right for model, grades in scores.grades.items()}
    deferred, covered = _deferred(scores), _covered(scores)

    def shares(events: Mapping[Model, Mask], members: Mask) -> dict[Model, float]:
        return {model: float(events[model][members].mean()) for model in MODELS}

    return [
        ClassResult(
            name=name,
            images=int(members.sum()),
            accuracy=shares(right, members),
            deferred=shares(deferred, members),
            coverage=shares(covered, members),
        )
        for index, name in enumerate(classes)
        if (members := labels == index).any()
    ]


def _deferred(scores: Scores) -> dict[Model, Mask]:
    """The baselines defer as many images as Demur, the least confident first."""
    doubts = {model: -grades.confidence for model, grades in scores.grades.items()}
    return _matched(doubts, scores.outcomes.deferred)


def _covered(scores: Scores) -> dict[Model, Mask]:
    """The baselines' sets miss as many images as Demur's, and always hold the top class."""
    surprises = {model: np.where(g.right, 0, g.nll) for model, g in scores.grades.items()}
    missed = _matched(surprises, ~scores.outcomes.covered)
    return {model: ~events for model, events in missed.items()}


def _matched(scores: Mapping[Model, Floats], ours: Mask) -> dict[Model, Mask]:
    count = int(ours.sum())
    return {
        model: ours if model == "demur" else values > matched_threshold(values, count)
        for model, values in scores.items()
    }
