"""Where today's traffic begins: the last change that the scores or the live test's bets show.

A change that is missed makes a promise false, and one that is imagined only costs labels. So these
tests are keener than an alarm, and where the time of a change is in doubt they take the later one.
"""

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from demur.promises.eligibility import may_show_change
from demur.promises.evidence import FOREIGN, SKIPPED, UNLABELLED, Origin, Rows, is_defect
from demur.promises.live import Bets, live_tests, starting_wealth
from demur.promises.rates import DELTA
from demur.promises.risk_control import Certificate
from demur.tensors import Floats, Integers

# `benchmarks.loop` measures what these find, and what they cost where nothing has changed.
CHANGE_Z = 3.7  # For the best of all steps and ramps.
TREND_Z = 2.2  # For one ramp over all the rows, towards the worse. Only older rows are lost to it.
_PLAUSIBLE = 3  # A fit whose z² is within this of the best may as well be the true one.
_LEAST_SHIFT = 0.05  # Deviations between today and the mean. A long record shows even less.
_DRIFT_BIAS = 0.6  # Rows are kept while their mean lags today by under this many standard errors.
_LEAST_SPREAD = 0.3  # For rare events, so that the last image alone is no change.


def last_change(
    rows: Rows, certificate: Certificate | None = None, since: float = 0, inspects: bool = False
) -> float:
    """The time from which one model's rows show no step, no drift and no broken promise.

    In inspection, that defects come or go is no change.
    """
    since = _last_refutation(rows, certificate, since) if certificate else since
    return _last_shift(rows[~(is_defect(rows.label) & inspects)], since)


def _last_shift(rows: Rows, since: float) -> float:
    rows = _in_order(rows[(rows.label != SKIPPED) & (rows.origin != Origin.DEFERRED)])
    while len(np.unique((rows := rows[rows.time >= since]).time)) > 1:
        starts = np.flatnonzero(np.diff(rows.time, prepend=-1))  # Rows of one time stay together.
        first = max(_first_of_today(signal, starts) for signal in _signals(rows))
        if rows.time[first] == rows.time[0]:
            break
        since = float(rows.time[first])
    return since


def _last_refutation(rows: Rows, certificate: Certificate, since: float) -> float:
    """The time at which the winning bet against one of the bundle's promises was placed.

    This is one look, so the bets may favour the latest images, which an alarm cannot.
    """
    rows = _in_order(rows[may_show_change(rows) & (rows.time >= since)])
    outcomes = certificate.rule.outcomes(rows)
    for name, label, limit, _ in live_tests(certificate):
        failed, counts = outcomes.failures(name, certificate.terms.index(label))
        if name != "ood_rate":  # Someone may have picked a folder's images for their errors.
            counts &= rows.origin == Origin.AUDIT
        elif (rows.label == UNLABELLED).any() and not certificate.terms.inspects:
            # Some of them are foreign, and rightly flagged.
            limit += (1 - limit) * np.mean(certificate.calibration.rows.label < UNLABELLED)
        places = np.arange(counts.sum()) + 1
        starts = starting_wealth(places) + 1 / places[::-1] / np.sum(1 / places)
        if Bets.from_each(failed[counts], starts).refute(limit, DELTA):
            gains = Bets.from_each(failed[counts], failed[counts] * 1.0).log_gains(limit)
            since = max(since, float(rows.time[counts & failed][gains[:-1].argmax()]))
    return since


def _in_order(rows: Rows) -> Rows:
    return rows[np.lexsort((np.random.default_rng(0).random(len(rows)), rows.time))]


def _signals(rows: Rows) -> list[Floats]:
    """Standardised, and higher for the worse. Within classes, since parts often come in batches."""
    groups = np.where(rows.label >= 0, rows.label, rows.predicted)
    ranks = (rankdata(x) / (len(rows) + 1) for x in (rows.ood_score, -rows.confidence))
    signals = []
    for values in (*map(ndtri, ranks), rows.wrong & (rows.label >= 0), rows.label == FOREIGN):
        residuals = values - values.mean()
        residuals -= (np.bincount(groups, residuals) / (np.bincount(groups) + 2))[groups]
        signals.append((residuals - residuals.mean()) / max(residuals.std(), _LEAST_SPREAD))
    return signals


def _first_of_today(signal: Floats, starts: Integers) -> int:
    """Fits a step and a ramp from each of the `starts` to the end, by least squares."""
    n, m = len(signal), (len(signal) - starts).astype(float)
    tails = signal[::-1].cumsum()
    products = np.append(tails[::-1][starts], tails.cumsum()[::-1][starts])
    sums, squares = np.append(m, m * (m + 1) / 2), np.append(m, m * (m + 1) * (2 * m + 1) / 6)
    spreads = (squares - sums**2 / n).clip(min=1e-3)
    z, sizes = products / np.sqrt(spreads), np.abs(products) / spreads
    z[sizes * (np.append(m / m, m) - sums / n) < _LEAST_SHIFT] = 0
    # On a ramp, the mean of the last w rows lags by slope · w / 2, and its error is 1 / √w.
    kept = (2 * _DRIFT_BIAS / sizes[len(m) :].clip(min=1e-9)) ** (2 / 3)
    firsts = np.append(starts, np.clip(n - kept, starts, n - 1))
    if np.abs(z).max() > CHANGE_Z:
        return int(firsts[z**2 >= np.max(z**2) - _PLAUSIBLE].max())
    return int(firsts[len(m)]) if z[len(m)] > TREND_Z else 0
