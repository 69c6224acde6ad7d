"""Measured shares, and whether they agree with what was promised."""

from collections import Counter

import numpy as np
from scipy.special import betaincinv
from scipy.stats import betabinom, binom

from service.core.arrays import Mask
from service.core.predictor import Predictor
from training.evaluation.bootstrap import TAIL
from training.evaluation.outcomes import Outcomes
from training.evaluation.results import PromiseCheck, Share, Standing


def share_of(events: Mask) -> Share:
    """With its Clopper–Pearson interval, which stays honest at 0 and at 1."""
    count, of = int(events.sum()), len(events)
    low = betaincinv(count, of - count + 1, TAIL) if count else 0
    high = betaincinv(count + 1, of - count, 1 - TAIL) if count < of else 1
    return Share(value=count / of, low=low, high=high, count=count, of=of)


def check_promises(predictor: Predictor, outcomes: Outcomes) -> list[PromiseCheck]:
    promises = list(predictor.promises.each())
    alike = Counter(name for name, _, _ in promises)
    calibration = predictor.calibration.labelled.label
    checks = []
    for name, label, promise in promises:
        index = None if label is None else predictor.manifest.classes.index(label)
        events = outcomes.events(name, index)
        if name.endswith("coverage"):
            images = len(calibration) if index is None else int(np.sum(calibration == index))
            found = standing(~events, 1 - promise.rate, alike[name], averaged_over=images)
        else:
            found = standing(events, promise.rate, alike[name])
        checks.append(
            PromiseCheck(
                name=name,
                label=label,
                rate=promise.rate,
                threshold=promise.threshold if np.isfinite(promise.threshold) else None,
                certified=promise.certified,
                measured=share_of(events) if len(events) else None,
                standing=found,
            )
        )
    return checks


def standing(
    failures: Mask, limit: float, tests: int = 1, averaged_over: int | None = None
) -> Standing:
    """A limit is broken when chance would rarely give so many failures, in any of `tests` tries.

    One that holds only on average over calibration sets of some size also varies with that set.
    """
    count, trials = int(failures.sum()), len(failures)
    if not trials:
        return "untested"
    if count <= round(limit * trials, 9):
        return "kept"
    if averaged_over is None:
        chance = binom.sf(count - 1, trials, limit)
    else:
        size = averaged_over + 1
        chance = betabinom.sf(count - 1, trials, size * limit, size * (1 - limit))
    return "broken" if chance < TAIL / tests else "within sampling error"
