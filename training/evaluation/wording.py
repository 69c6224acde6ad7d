"""How the terminal and the page name things and write numbers."""

from service.core.promises import Promise
from training.evaluation.results import OURS, Estimate, Model, PromiseCheck

MODEL_NAMES: dict[Model, str] = {
    "backbone": "Backbone",
    "scaled": "Backbone, temperature scaled",
    "demur": "Demur",
}
METRICS = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE",
    "mce": "MCE",
    "aurc": "AURC",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR95",
}

_IN_PERCENT = ("share", "accuracy", "auroc", "aupr", "fpr95")
_SCORES = {
    "entropy": "entropy",
    "msp": "1 − MSP",
    "mean_entropy": "mean entropy",
    "mean_kl": "mean KL",
}
_SOURCES = {
    "backbone": "Backbone",
    "scaled": "Temperature scaled",
    "demur": "Demur",
    "component": "Part of the OOD score",
}


def percent(share: float) -> str:
    """Never 0% or 100% unless that is exact."""
    if (from_end := min(share, 1 - share)) < 1e-12:
        return f"{share:z.0%}"
    return f"{share:.2%}" if from_end > 5e-5 else f"{min(max(share, 1e-5), 1 - 1e-5):.3%}"


def figure(value: float, metric: str) -> str:
    return percent(value) if metric in _IN_PERCENT else _digits(value, metric, "")


def interval(found: Estimate, metric: str) -> str:
    return f"{figure(found.low, metric).removesuffix('%')} to {figure(found.high, metric)}"


def change(value: float, metric: str) -> str:
    """A difference of percentages is in points."""
    text = f"{100 * value:+z.2f}" if metric in _IN_PERCENT else _digits(value, metric, "+z")
    return text.replace("-", "−")


def stated(name: str, promise: Promise | PromiseCheck | None) -> str:
    if promise is None:
        return ""
    limit = f"{'≥' if name.endswith('coverage') else '≤'} {percent(promise.rate)}"
    return limit if promise.certified else "not certified"


def detector_name(key: str) -> str:
    if key == OURS:
        return "Demur: OOD score"
    source, _, score = key.partition(".")
    return f"{_SOURCES[source]}: {_SCORES.get(score, score.replace('_', ' '))}"


def _digits(value: float, metric: str, sign: str) -> str:
    return f"{value:{sign}.{5 if metric in ('brier', 'aurc') else 4}f}"
