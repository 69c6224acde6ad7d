"""The alerts on OOD rate, deferrals and drift, in NumPy: Prometheus is too slow for 100 days.

Settings and waits are read from the rule files, and a test holds the formulas against promtool.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from numpy.lib.stride_tricks import sliding_window_view

from demur.service.monitoring.drift import distance, noise_floor, rate_limit
from demur.tensors import Floats, Mask

RULES = Path(__file__).parents[2] / "docker" / "prometheus"
SHORT, ACTIVE, LONG = 10, 60, 360  # Minutes.


def read_rules(name: str) -> list[dict[str, Any]]:
    (group,) = yaml.safe_load((RULES / name).read_bytes())["groups"]
    return list(group["rules"])


_EXPRESSIONS = {rule["record"]: rule["expr"] for rule in read_rules("recording.yml")}
_WAITS = {rule["alert"]: int(rule["for"].removesuffix("m")) for rule in read_rules("alerts.yml")}
EFFECT_SIZE = float(_EXPRESSIONS["demur:effect_size"])
MIN_FOR_RATES = float(_EXPRESSIONS["demur:min_images_for_rates"])
MIN_FOR_DRIFT = float(_EXPRESSIONS["demur:min_images_for_drift"])


@dataclass(frozen=True)
class Counts:
    """How much each of the service's counters grew in each minute."""

    predictions: Floats
    ood: Floats
    expected_ood: Floats
    deferrals: Floats
    expected_deferrals: Floats
    calibration_variance: Floats
    percentile: Floats  # (minutes, scores, edges), cumulative over the edges

    def then(self, later: Self) -> Self:
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))

    def over(self, minutes: int) -> Self:
        return type(self)(*(_increase(values, minutes) for values in vars(self).values()))


def excesses(counts: Counts, promised: float) -> dict[str, Floats]:
    """Each alert's `:excess` series, by minute; NaN where Prometheus has none."""
    short, long = counts.over(SHORT), counts.over(LONG)
    slow = (short.predictions < MIN_FOR_DRIFT) & (_increase(counts.predictions, ACTIVE) > 0)
    in_short, in_long = _excesses(short, promised), _excesses(long, promised)
    return {
        name: np.fmax(in_short[name], np.where(slow, in_long[name], np.nan)) for name in in_short
    }


def firing(counts: Counts, promised: float) -> dict[str, Mask]:
    """The minutes in which each alert fires."""
    return {
        name: np.asarray(
            sliding_window_view(np.pad(excess > 0, (_WAITS[name], 0)), _WAITS[name] + 1).all(axis=1)
        )
        for name, excess in excesses(counts, promised).items()
    }


def _excesses(window: Counts, promised: float) -> dict[str, Floats]:
    images = np.maximum(window.predictions, 1)
    margin = EFFECT_SIZE + noise_floor(window.calibration_variance / images, images)
    flags = np.maximum(promised, window.expected_ood / images)
    deferrals = flags + (window.expected_deferrals - window.expected_ood) / images
    ood_limit, deferral_limit = (rate_limit(np.minimum(1, x), margin) for x in (flags, deferrals))
    drift = distance(window.percentile / images[:, None, None]).max(axis=1)
    enough = images >= MIN_FOR_RATES
    return {
        "DemurOodRate": np.where(enough, window.ood / images - ood_limit, np.nan),
        "DemurDeferralRate": np.where(enough, window.deferrals / images - deferral_limit, np.nan),
        "DemurDrift": np.where(images >= MIN_FOR_DRIFT, drift - margin, np.nan),
    }


def _increase(values: Floats, minutes: int) -> Floats:
    totals = np.cumsum(values, axis=0)
    return np.concatenate([totals[:minutes], totals[minutes:] - totals[:-minutes]])
